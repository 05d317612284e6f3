"""Times whole commands, three times each: `verify` of SmolLM2-135M as f32 with both legs, and `--help`.

The first `verify` also creates the MLflow database. The file is in the page cache, having just been written.
"""

import os
import tempfile
from pathlib import Path

from benchmarks.record import Benchmark, run
from logitproof.evidence.resolve import resolve_name
from logitproof.publish.convert import convert


def measure(benchmark: Benchmark) -> None:
    source = resolve_name("smollm2-135m").model
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "f32.gguf")
        convert(source, path, "f32")
        own_workspace = os.environ | {"LOGITPROOF_HOME": folder}
        for _ in range(3):
            options = ("--source", source.path, "--no-replay")
            done = benchmark.command("verify", "verify", path, *options, env=own_workspace)
            benchmark.gate("both legs pass", done.stdout.startswith("engine: pass; file: pass\n"))
            benchmark.gate("the help lists verify", "verify" in benchmark.command("help", "--help").stdout)


if __name__ == "__main__":
    run(measure, model="smollm2-135m")
