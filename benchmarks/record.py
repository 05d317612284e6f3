"""The record that every benchmark fills from the live machine and logs to MLflow. What is unknown is null."""

import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
from threadpoolctl import threadpool_info

from logitproof.engines.cores import usable_cores
from logitproof.evidence.identity import identify_code, identify_environment, identify_files
from logitproof.evidence.jobs import Job
from logitproof.evidence.resolve import resolve_name
from logitproof.results.result import CheckResult

LOGITPROOF = Path(sys.executable).with_name("logitproof")


class Benchmark:
    def __init__(self) -> None:
        self.samples: dict[str, list[float]] = {}
        self.units: dict[str, str] = {}
        self.gates: dict[str, bool] = {}
        self.model_files: Sequence[Path] = ()

    def sample(self, name: str, value: float, unit: str) -> None:
        self.samples.setdefault(name, []).append(float(value))
        self.units[name] = unit

    def timed(self, name: str, work: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        outcome = work()
        self.sample(name, time.perf_counter() - start, "s")
        return outcome

    def command(self, name: str, *arguments: str | Path, **options: Any) -> subprocess.CompletedProcess[str]:
        """Times the whole `logitproof` process."""
        command = [LOGITPROOF, *arguments]
        return self.timed(name, partial(subprocess.run, command, capture_output=True, text=True, **options))

    def with_peak_memory(self, name: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        """Times the command, and samples the most memory that all of its processes held together."""
        with tempfile.TemporaryFile("w+") as printed:
            start, process, peak = time.perf_counter(), psutil.Popen([LOGITPROOF, *arguments], stdout=printed), 0
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(True))))
                time.sleep(0.05)
            self.sample(name, time.perf_counter() - start, "s")
            self.sample(f"{name}.memory", peak / 1e6, "MB")
            printed.seek(0)
            return subprocess.CompletedProcess(arguments, process.returncode, printed.read())

    def gate(self, claim: str, holds: object) -> None:
        """A figure counts only if the work it timed was right, every time."""
        self.gates[claim] = self.gates.get(claim, True) and bool(holds)

    def result(self, name: str, procedure: str | None) -> CheckResult:
        series = {
            key: {
                "unit": self.units[key],
                "samples": values,
                "median": statistics.median(values),
                "min": min(values),
                "max": max(values),
                "stdev": statistics.stdev(values) if len(values) > 1 else None,
            }
            for key, values in self.samples.items()
        }
        verdict = "inconclusive" if not self.gates else "pass" if all(self.gates.values()) else "fail"
        machine = hardware()
        rows = [
            (key, *(f"{each[part]:.3g}" for part in ("median", "min", "max")), each["unit"], str(len(each["samples"])))
            for key, each in series.items()
        ]
        return CheckResult(
            headline=f"{name} on {machine['cpu']}, {machine['usable_cores']} cores; correctness gate: {verdict}",
            verdict=verdict,
            table=[("", "median", "min", "max", "unit", "samples"), *rows],
            summary=[f"Does not hold: {claim}." for claim, holds in self.gates.items() if not holds],
            metrics={key: each["median"] for key, each in series.items()},
            attachments={
                "benchmark": {
                    "format_version": 1,
                    "procedure": procedure,
                    "hardware": machine,
                    "software": identify_environment().model_dump() | {"code": identify_code().model_dump()},
                    "model": [file.model_dump() for file in identify_files(self.model_files)] or None,
                    "series": series,
                    "gates": self.gates,
                }
            },
        )


def hardware() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    named = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(named, platform.processor() or None),
        "physical_cores": psutil.cpu_count(logical=False),
        "usable_cores": usable_cores(),
        "memory_bytes": psutil.virtual_memory().total,
        "blas_kernel": next((pool["architecture"] for pool in threadpool_info() if "architecture" in pool), None),
        "load_average": psutil.getloadavg()[0],
    }


def run(measure: Callable[[Benchmark], None], model: str | None = None) -> None:
    """Measures, logs and exits. The procedure is the docstring of the module that defines `measure`."""
    from logitproof.cli.outcome import log_job, show

    module = sys.modules[measure.__module__]
    name = Path(str(module.__file__)).stem

    def measured() -> CheckResult:
        benchmark = Benchmark()
        benchmark.model_files = resolve_name(model).model.files if model else ()
        measure(benchmark)
        return benchmark.result(name, module.__doc__)

    job = Job(f"benchmark {name}", f"python -m benchmarks.{name}", {"check.name": "benchmark", "benchmark": name})
    sys.exit(show(log_job(job, measured)))
