"""Runs `inspect` and `verify` on every file of the malformed corpus, for each process's time and peak memory."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.record import LOGITPROOF, Benchmark, run
from logitproof.contract.malformed_cases import cases, control
from logitproof.evidence.resolve import resolve_name

# A child's peak counts its parent's memory, so a small parent starts it.
_PARENT = (
    "import resource, subprocess, sys, time; start = time.perf_counter(); code = subprocess.call(sys.argv[1:]);"
    "print(code, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
_BYTES_PER_UNIT = 1 if sys.platform == "darwin" else 1024


def measure(benchmark: Benchmark) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "malformed.gguf")
        for case in cases(control(resolve_name("synthetic").model)):
            path.write_bytes(case.data)
            # A GGUF that only contradicts itself gets a verdict from `verify`.
            for name in ("inspect", "verify") if case.stage == "reader" else ("inspect",):
                command = [sys.executable, "-S", "-c", _PARENT, LOGITPROOF, name, path]
                done = subprocess.run(command, capture_output=True, text=True, check=True)
                code, seconds, peak = done.stdout.split()
                benchmark.sample(f"{name}.time", float(seconds), "s")
                benchmark.sample(f"{name}.memory", int(peak) * _BYTES_PER_UNIT / 1e6, "MB")
                named = re.search(case.message, done.stderr) and re.search(r" at byte \d+: ", done.stderr)
                benchmark.gate(f"{case.name} gets exit 2 with its field and offset", code == "2" and named)


if __name__ == "__main__":
    run(measure, model="synthetic")
