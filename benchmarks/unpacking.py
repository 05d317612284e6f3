"""Unpacks a random 1024 by 4096 matrix of each type to float32, here and with the gguf package, 21 times each.

Both run as in a sweep, where freed memory is reused. Ours uses all cores, and the gguf package one.
"""

from functools import partial

import gguf
import numpy as np
import torch

from benchmarks.generated import random_blocks
from benchmarks.record import Benchmark, run
from logitproof.engines.streamed.device import Device
from logitproof.formats.blocks import unpack


def measure(benchmark: Benchmark) -> None:
    device = Device("cpu")
    with device.computing():
        compare(benchmark)


def compare(benchmark: Benchmark) -> None:
    for name in ("Q4_K", "Q5_K", "Q6_K", "Q8_0"):
        raw = random_blocks(name, 1024, 4096, seed=0)
        for _ in range(21):
            theirs = benchmark.timed(f"{name}.gguf", partial(gguf.dequantize, raw, gguf.GGMLQuantizationType[name]))
            ours = benchmark.timed(f"{name}.ours", partial(unpack, torch.from_numpy(raw), name))
            benchmark.gate(f"{name} has the same bits", ours.numpy().tobytes() == theirs.tobytes())
        seconds = [np.median(benchmark.samples[f"{name}.{side}"]) for side in ("gguf", "ours")]
        benchmark.sample(f"{name}.speedup", seconds[0] / seconds[1], "times")


if __name__ == "__main__":
    run(measure)
