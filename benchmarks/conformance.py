"""Runs the kit on each engine, times that, and writes the table of differences in docs/debug-an-engine.md.

python -m benchmarks.conformance ENGINE...

Each ENGINE is the options of `conform` as one word, such as "--engine build --label 'llama.cpp 8646'", or a .json file
that `conform --json` has printed. With none, the pinned llama.cpp is only timed.
"""

import json
import re
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.record import Benchmark, run
from logitproof.locations import CHECKOUT
from logitproof.report.markdown import render_markdown
from logitproof.results.result import CheckResult

HEAD = ("Engine", "Types", "Pass", "Fail", "Inconclusive", "Unsupported", "Differences")


def measure(benchmark: Benchmark) -> None:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        kit = Path(folder, "kit")
        for number, engine in enumerate(sys.argv[1:] or ["--engine llamacpp"], 1):
            if engine.endswith(".json") and Path(engine).is_file():
                printed = Path(engine).read_text(encoding="utf-8")
            else:
                if not kit.exists():
                    benchmark.gate("the kit is written", benchmark.command("kit", "kit", kit).returncode == 0)
                options = (*shlex.split(engine), "--no-replay", "--json")
                printed = benchmark.command(f"conform.{number}", "conform", kit, *options).stdout
            result = json.loads(printed)
            benchmark.gate(f"{engine} passes on some model", result.get("metrics", {}).get("pass"))
            blamed = {each["blame"] for each in result.get("findings", ())}
            benchmark.gate("no file of the kit is blamed", "file" not in blamed)
            results.append(result)
    if sys.argv[1:] and all(benchmark.gates.values()):
        page = CHECKOUT / "docs" / "debug-an-engine.md"
        page.write_text(with_table(page.read_text(encoding="utf-8"), results), encoding="utf-8")


def with_table(page: str, results: list[dict[str, Any]]) -> str:
    table = render_markdown(CheckResult(table=[HEAD, *map(row_of, results)]))
    return re.sub(rf"^\| {HEAD[0]} \| {HEAD[1]} \|.*\n(\|.*\n)*", lambda _: table + "\n", page, flags=re.MULTILINE)


def row_of(result: dict[str, Any]) -> tuple[str, ...]:
    models: dict[str, dict[str, None]] = {}
    for model in result["models"]:
        for found in model["findings"]:
            models.setdefault(found["cause"], {})[model["name"]] = None
    types = dict.fromkeys(file["type"] for model in result["models"] for file in model["files"])
    counts = (str(result["metrics"][name.lower()]) for name in HEAD[2:-1])
    differences = "; ".join(f"{cause} on {', '.join(names)}" for cause, names in sorted(models.items()))
    return result["engine"], ", ".join(types), *counts, differences or "none"


if __name__ == "__main__":
    run(measure)
