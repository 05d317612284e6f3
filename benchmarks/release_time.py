"""Times `verify` on a folder with five types of SmolLM2-135M, one of them broken, against five separate commands.

It does so with both legs, and with the file leg alone. Name `both` or `file` to run only that. Each of the two ways has
a workspace of its own, so each hashes its inputs once. The processor's seconds are those of all processes together.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil

from benchmarks.record import Benchmark, run
from logitproof.evidence.database import open_store
from logitproof.evidence.resolve import resolve_name
from logitproof.formats.gguf_reader import read_gguf
from logitproof.publish.convert import convert

TYPES, BROKEN = ("f16", "q8_0", "q5_k_m", "q4_k_m", "q4_0"), "q5_k_m"
ENGINES = {"both": "llamacpp", "file": "none"}


def measure(benchmark: Benchmark) -> None:
    source = resolve_name("smollm2-135m").model
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "release")).mkdir()
        for name in TYPES:
            convert(source, folder / f"{name}.gguf", name)
        _zero_a_tensor(folder / f"{BROKEN}.gguf")
        for part in sys.argv[1:] or ENGINES:
            options = "--source", str(source.path), "--engine", ENGINES[part]
            alone = _verify(benchmark, f"{part}.separate", sorted(folder.iterdir()), options, Path(scratch))
            (whole,) = _verify(benchmark, f"{part}.folder", [folder], options, Path(scratch))
            for measured in ("", ".processor"):
                ours, theirs = (benchmark.samples[f"{part}.{way}{measured}"][0] for way in ("folder", "separate"))
                benchmark.sample(f"{part}.ratio{measured}", ours / theirs, "")
            failed = [each["name"] for each in whole["files"] if each["verdict"] != "pass"]
            benchmark.gate("only the broken file fails", (failed, whole["exit_code"]) == ([f"{BROKEN}.gguf"], 1))
            for key in ("verdict", "findings", "not_checked", "metrics"):
                is_same = [each[key] for each in whole["files"]] == [each[key] for each in alone]
                benchmark.gate(f"each file has the same {key} as alone", is_same)


def _zero_a_tensor(path: Path) -> None:
    tensor = read_gguf(path).tensors["blk.12.ffn_down.weight"]
    with path.open("r+b") as file:
        file.seek(tensor.offset)
        file.write(bytes(tensor.nbytes))


def _verify(
    benchmark: Benchmark, name: str, models: list[Path], options: tuple[str, ...], scratch: Path
) -> list[dict[str, Any]]:
    """Samples the time that a command for each of the models takes in all, and returns their JSON."""
    open_store(workspace := scratch / name)
    environment, before = os.environ | {"LOGITPROOF_HOME": str(workspace)}, _seconds_of_children()
    done = [benchmark.command(name, "verify", each, *options, "--json", env=environment) for each in models]
    benchmark.samples[name] = [sum(benchmark.samples[name])]
    benchmark.sample(f"{name}.processor", _seconds_of_children() - before, "s")
    return [json.loads(each.stdout) for each in done]


def _seconds_of_children() -> float:
    times = psutil.Process().cpu_times()
    return times.children_user + times.children_system


if __name__ == "__main__":
    run(measure, model="smollm2-135m")
