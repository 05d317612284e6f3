"""Measures the span profile on SmolLM2-135M and the first three built-in probes, with real engines at each precision.

Each trace is judged with all its taps, with block outputs and logits, and with logits alone. The smallest fault is the
least of 1, 2, 5, 10... millionths by which a block's output can be scaled and be caught, in every block.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.record import Benchmark, run
from benchmarks.step_noise import LADDER
from logitproof.engines.base import Backend
from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import load_probes
from logitproof.engines.recorded import RecordedBackend
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.evidence.resolve import resolve_name
from logitproof.formats.traces import write_trace
from logitproof.graph.taps import role_of
from logitproof.model.model import NativeModel, open_model
from logitproof.publish.convert import convert
from logitproof.verify.judges.noise_judge import NoiseJudge
from logitproof.verify.judges.spans import spans_of
from logitproof.verify.tolerances import span_profile

TAP_SETS = {"all": None, "blocks": ("embed", "resid_post", "logits"), "logits": ("logits",)}


def engines(source: NativeModel, folder: Path) -> Iterator[tuple[str, str, Backend]]:
    for precision in ("float32", "float16", "bfloat16"):
        engine = TransformersBackend(source)
        # RoPE's frequencies are buffers, which a 16-bit checkpoint leaves in float32 too.
        for parameter in engine.network.parameters():
            parameter.data = parameter.data.to(getattr(torch, precision))
        yield precision, precision, engine
    convert(source, folder / "m.gguf", "q4_k_m")
    with LlamaCppBackend(open_model(folder / "m.gguf"), "f16") as quantized:
        yield "ggml_q4_k_m", "ggml", quantized


def measure(benchmark: Benchmark) -> None:
    source, profile = resolve_name("smollm2-135m").model, span_profile()
    prompts = list(load_probes(None, source, None, 512).token_ids.values())[:3]
    with tempfile.TemporaryDirectory() as folder:
        for label, precision, engine in engines(source, Path(folder)):
            reference, rung = NumpyBackend(engine.model), 0
            for token_ids in prompts:
                trace = engine.trace(token_ids)
                for tap_set, roles in TAP_SETS.items():
                    taps = {tap: values for tap, values in trace.items() if roles is None or role_of(tap) in roles}
                    write_trace(path := Path(folder, "t.safetensors"), token_ids, taps, precision)
                    judge = NoiseJudge(recorded := RecordedBackend(engine.model, path))
                    rows, gains = [], []
                    for span in spans_of(recorded, "", token_ids):
                        for each in judge.judge(reference, span, (), list(span.taps)):
                            benchmark.gate(f"{label} passes with {tap_set}", each.within_limit)
                            gains.append(abs(each.gain or 0))
                            rows.append(each.by_position * (profile.row_limit / each.limit))
                        tap = list(span.taps)[-1]
                        while tap_set == "blocks" and token_ids is prompts[0] and role_of(tap) == "resid_post":
                            scaled = replace(span, taps={tap: span.taps[tap] * np.float32(1 + LADDER[rung])})
                            if not judge.judge(reference, scaled, (), [tap])[0].within_limit:
                                break
                            rung += 1
                    benchmark.sample(f"{label}.{tap_set}.gain", max(gains), "relative change")
                    benchmark.sample(f"{label}.{tap_set}.row", max(map(np.max, rows)), "times the noise")
                    benchmark.sample(f"{label}.{tap_set}.typical", max(map(np.median, rows)), "times the noise")
            benchmark.sample(f"{label}.smallest_fault", LADDER[rung], "relative change")


if __name__ == "__main__":
    run(measure, model="smollm2-135m")
