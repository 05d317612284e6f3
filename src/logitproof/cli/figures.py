"""The pipeline's `figures` stage, which writes the files that DVC compares. They hold no run id, time or path."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from logitproof.cli.gate import run_id_in
from logitproof.errors import InputError
from logitproof.evidence.figures import figures_of
from logitproof.evidence.manifest import Manifest
from logitproof.evidence.store import Store, state_of
from logitproof.formats.files import replacing, to_json, write_json
from logitproof.locations import workspace
from logitproof.results.measures import SIGNED_MEASURE
from logitproof.results.result import CheckResult

_PLOTS = ("kl_against_size", "error_by_block", "ablation_by_block")
_FILE_FIGURES = ("kl", "same_top", "perplexity", "bytes")


def write_figures(receipts: Sequence[Path], folder: Path) -> int:
    """Writes `metrics.json`, and a file of points for each plot. Judging the verdicts is left to the gate."""
    store = Store(workspace())
    assert store.client
    metrics: dict[str, Any] = {}
    plots: dict[str, list[str]] = {name: [] for name in _PLOTS}
    for receipt in receipts:
        if stored := _valid_result(store, receipt):
            metrics[receipt.stem] = _stage_metrics(*stored)
            for plot, point in _points(receipt.stem, *stored):
                plots[plot].append(to_json(point))
        else:
            metrics[receipt.stem] = {"verdict": "missing"}
    write_json(folder / "metrics.json", metrics)
    for name, points in plots.items():
        with replacing(folder / f"{name}.json") as scratch:
            scratch.write_text("[\n" + ",\n".join(points) + "\n]\n", encoding="utf-8")
    return 0


def _valid_result(store: Store, receipt: Path) -> tuple[Manifest, CheckResult] | None:
    try:
        run = store.run(run_id_in(receipt) or "")
        with tempfile.TemporaryDirectory() as scratch:
            return store.fetch(run, Path(scratch)) if state_of(run) == "valid" else None
    except InputError:
        return None


def _stage_metrics(manifest: Manifest, result: CheckResult) -> dict[str, Any]:
    check = str(manifest.settings["check.name"])
    metrics: dict[str, Any] = {"verdict": result.verdict} if result.verdict else {}
    metrics |= {key: _rounded(value) for key, value in figures_of(check, result.metrics).items()}
    if check == "quality":
        for file in result.details["files"]:
            metrics[file["name"]] = {key: _rounded(file[key]) for key in _FILE_FIGURES}
    return metrics


def _points(stage: str, manifest: Manifest, result: CheckResult) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each point with its plot. A plot has a panel for each model and measure, and lines within it."""
    check, model = manifest.settings["check.name"], manifest.settings.get("model.name")
    line = stage.replace(f"-{model}", "", 1).removeprefix("verify-").removeprefix("ablate-")
    sizes = []
    if check == "quality":
        sizes = [(file["name"], file["bytes"], file["kl"]) for file in result.details["files"]]
    elif check == "verify":
        sizes = [(line, sum(file.bytes for file in manifest.inputs["model"]), result.metrics.get("file.mean_kl"))]
    # `quality` runs a long text and `verify` its probes, so their KLs do not share a panel.
    for name, size, kl in sizes:
        if kl is not None:
            place = {"panel": f"{model}: {check}", "line": name}
            yield "kl_against_size", place | {"megabytes": _rounded(size / 1e6), "kl": _rounded(kl)}
    if check == "ablate":
        plot, field, line = "ablation_by_block", "effect", f"{line} {manifest.settings['check.ablation']}"
    else:
        plot, field = "error_by_block", "error"
    for key, values in result.layer_metrics.items():
        if check == "ablate" or key.endswith("_error"):
            # A logarithmic axis can show only the size of a signed effect.
            panel = f"{model}: size of {key}" if key.endswith(SIGNED_MEASURE) else f"{model}: {key}"
            for block, value in enumerate(values):
                if value is not None:
                    yield plot, {"panel": panel, "line": line, "block": block, field: _rounded(abs(value))}


def _rounded(value: float | None) -> float | str:
    """Keeps four digits, so that the last bits of a sum do not show as a change. DVC would leave out a null."""
    if value is None or not math.isfinite(value):
        return "not finite"
    return value if isinstance(value, int) else float(f"{value:.4g}")
