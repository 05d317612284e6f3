"""The pictures of a sweep, a fleet, a calibration and a quantization, as PNG."""

import io
import re
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import CenteredNorm, LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from logitproof.formats.stored import Array
from logitproof.graph.taps import layer_of
from logitproof.report.printable import printable
from logitproof.results.measures import SIGNED_MEASURE, measure_of
from logitproof.results.result import CheckResult

Records = Sequence[dict[str, Any]]

_KL = "KL (nats)"
_MOST_LABELS = 40
_LEAST_KL = 1e-7
"""Stands in for zero on a logarithmic axis."""
_LABELS = {"layer": "whole block", "attn": "attention", "ffn": "FFN", "head": "top head", "expert": "top expert"}
_LABELS |= {"conv": "convolution", "shared": "shared expert", "neuron": "top neuron"}
_AXES = {"kl": _KL, "cosine_distance": "cosine distance", SIGNED_MEASURE: "change of logit difference"}


def pictures(result: CheckResult) -> dict[str, bytes]:
    """Draws all the pictures that a result has, and returns them by file name."""
    rows = [row for row in result.details.get("components", ()) if row["kind"] in _LABELS]
    models = [each for each in result.details.get("models", ()) if each.get("by_layer")]
    # A model's name is text, not TeX.
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figures = {"layers": _by_layer(rows)} if rows else {}
        for kind in ("head", "expert"):
            if own := [row for row in rows if row["kind"] == kind]:
                figures[f"{kind}s"] = _heat_map(own, kind)
        if curve := result.details.get("greedy"):
            figures["greedy"] = _greedy(curve)
        if models:
            figures["fleet"] = _fleet(models)
        if doses := result.details.get("doses"):
            figures["dose"] = _doses(doses)
        if "source_perplexity" in result.details:
            figures["quality"] = _quality(result.details["files"])
        if "predicted_kl" in result.details and result.details["tensors"]:
            figures["costs"] = _tensor_costs(result.details["tensors"], "cosine_distance" in result.details)
        return {f"{name}.png": _png(figure) for name, figure in figures.items()}


def _axes(title: str, x: str, y: str, height: float = 4) -> tuple[Figure, Any]:
    figure = Figure((9, height), layout="constrained")
    return figure, figure.add_subplot(title=title, xlabel=x, ylabel=y)


def _plain_decades(axis: Any) -> None:
    axis.set_major_formatter(_decade_label)
    low, high = axis.get_view_interval()
    # An axis of less than two decades may show only one of them, and one number gives no scale.
    if is_short := high < 100 * low:
        axis.set_minor_locator(LogLocator(subs=(2, 5)))
    axis.set_minor_formatter(_decade_label if is_short else "")


def _decade_label(value: float, _: int | None) -> str:
    """Zero is drawn at `_LEAST_KL`, so that tick says so, and none below it has a number."""
    if np.isclose(value, _LEAST_KL, atol=0):
        return f"0 to {value:g}"
    return f"{value:g}" if value > _LEAST_KL else ""


def _on_axis(values: Array, measure: str) -> Array:
    return values if measure == SIGNED_MEASURE else np.maximum(values, _LEAST_KL)


def _scale_for(axes: Any, measure: str) -> None:
    """Draws a signed measure on a linear axis with a line at zero, and a distance on a logarithmic one."""
    if measure == SIGNED_MEASURE:
        axes.axhline(0, color="grey", linewidth=0.5)
    else:
        axes.set_yscale("log")
        _plain_decades(axes.yaxis)


def _estimates_note(rows: Records) -> str:
    return "" if all(row["exact"] for row in rows) else "\nDots were measured; all else is an estimate"


def _by_layer(rows: Records) -> Figure:
    key = measure_of(rows[0])
    figure, axes = _axes(f"Effect of ablation by block, with 95% intervals{_estimates_note(rows)}", "block", _AXES[key])
    for kind, label in _LABELS.items():
        top = {row["layer"]: row for row in sorted(rows, key=lambda row: abs(row[key])) if row["kind"] == kind}
        if layers := sorted(top):
            values = [[top[at][key], *(top[at][f"{key}_interval"] or [top[at][key]] * 2)] for at in layers]
            effect, low, high = _on_axis(np.array(values), key).T
            exact = [top[at]["exact"] for at in layers]
            style = "-" if all(exact) else ":"
            (line,) = axes.plot(layers, effect, style, marker="o", markersize=3, markevery=exact, label=label)
            axes.fill_between(layers, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _scale_for(axes, key)
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _heat_map(rows: Records, kind: str) -> Figure:
    grid = np.full([1 + max(row[key] for row in rows) for key in ("index", "layer")], np.nan)
    measure = measure_of(rows[0])
    for row in rows:
        grid[row["index"], row["layer"]] = row[measure]
    grid = _on_axis(grid, measure)
    figure, axes = _axes(
        f"Effect of ablating one {kind}{_estimates_note(rows)}", "block", kind, min(9, 2.2 + len(grid) / 7)
    )
    top = np.nanmax(np.abs(grid))
    if measure == SIGNED_MEASURE:
        # White is no effect, so a cell that was not swept must have another colour.
        axes.set_facecolor("lightgrey")
        image = axes.imshow(grid, aspect="auto", cmap="RdBu", norm=CenteredNorm(0, top or 1))
        figure.colorbar(image, label=_AXES[measure])
    else:
        # If no effect is above zero, all cells must get the lowest colour and not the highest.
        top = max(top, 10 * _LEAST_KL)
        image = axes.imshow(grid, aspect="auto", norm=LogNorm(np.clip(np.nanmin(grid), top / 1e5, top / 2), top))
        _plain_decades(figure.colorbar(image, label=_AXES[measure]).long_axis)
    if _estimates_note(rows):
        measured = [row for row in rows if row["exact"]]
        axes.scatter(*([row[key] for row in measured] for key in ("layer", "index")), 14, "white", edgecolors="black")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def _greedy(curve: Records) -> Figure:
    key, steps = measure_of(curve[0]), range(len(curve))
    figure, axes = _axes("Effect of all removals so far, with 95% intervals", "removed, in order", _AXES[key])
    values = [[row[key], *(row[f"{key}_interval"] or [row[key]] * 2)] for row in curve]
    effect, low, high = _on_axis(np.array(values), key).T
    axes.plot(steps, effect, marker="o", markersize=3)
    axes.fill_between(steps, low, high, alpha=0.15, linewidth=0)
    labelled = steps[:: -(-len(curve) // _MOST_LABELS)]
    axes.set_xticks(labelled, [curve[step]["name"] for step in labelled], rotation=40, ha="right")
    _scale_for(axes, key)
    return figure


def _fleet(models: Records) -> Figure:
    title = f"{' and '.join(dict.fromkeys(model['measure'] for model in models))} by relative depth"
    units = " or ".join(dict.fromkeys(_AXES[model["measure"].partition(".")[2]] for model in models))
    units = units.replace(_AXES[SIGNED_MEASURE], f"size of the {_AXES[SIGNED_MEASURE]}")
    figure, axes = _axes(title, "first block to last", units, 4 + len(models) / 5)
    lines = []
    for number, model in enumerate(models):
        kl = np.maximum(np.abs(np.array(model["by_layer"], float)), _LEAST_KL)
        style = ("-", "--", ":")[number // 10 % 3]
        lines += axes.semilogy(np.linspace(0, 1, len(kl)), kl, style, marker="o", markersize=3)
    _plain_decades(axes.yaxis)
    figure.legend(lines, [printable(model["name"])[-90:] for model in models], loc="outside lower left", frameon=False)
    return figure


def _doses(doses: Records) -> Figure:
    figure, axes = _axes(
        "Effect against cost, by strength", f"{_KL} on neutral text", "share of the held-out gap closed"
    )
    for prefix, label in (("", "the vector"), ("random_", "a random direction of its length")):
        points = [(max(dose[f"{prefix}kl"], _LEAST_KL), dose[f"{prefix}effect"]) for dose in doses]
        axes.semilogx(*zip(*points, strict=True), marker="o", markersize=4, label=label)
        for dose, point in zip(doses, points, strict=True):
            axes.annotate(f"{dose['strength']:g}", point, (4, 4), textcoords="offset points", fontsize=8)
    axes.axhline(0, color="grey", linewidth=0.5)
    _plain_decades(axes.xaxis)
    axes.legend(frameon=False)
    return figure


def _quality(files: Records) -> Figure:
    figure, axes = _axes("Mean KL against size, with 95% intervals", "size (MB)", _KL)
    axes.set_yscale("log")
    for file in (each for each in files if np.isfinite(each["kl"])):
        size = file["bytes"] / 1e6
        kl, low, high = np.maximum([file["kl"], *(file["kl_interval"] or [file["kl"]] * 2)], _LEAST_KL)
        axes.plot([size, size], [low, high], color="C0")
        axes.plot(size, kl, "o", color="C0")
        axes.annotate(printable(file["name"])[-50:], (size, kl), (6, 3), textcoords="offset points", fontsize=8)
    axes.margins(x=0.15)
    _plain_decades(axes.yaxis)
    return figure


def _tensor_costs(tensors: Records, is_encoder: bool) -> Figure:
    """Draws a row for each block, and a last one for the tensors outside them. Each cell shows its type."""
    layers = [layer_of(each["name"]) for each in tensors]
    kinds = [re.sub(r"^blk\.\d+\.|\.weight$", "", each["name"]) for each in tensors]
    columns, outside = sorted(set(kinds)), 1 + max(layer or 0 for layer in layers)
    grid = np.full((outside + 1, len(columns)), np.nan)
    figure, axes = _axes("What each tensor's type costs", "", "block", 2.2 + len(grid) / 6)
    for tensor, layer, kind in zip(tensors, layers, kinds, strict=True):
        row, column = outside if layer is None else layer, columns.index(kind)
        grid[row, column] = np.nan if tensor["cost"] is None else max(tensor["cost"], _LEAST_KL)
        axes.text(column, row, tensor["type"], ha="center", va="center", fontsize=min(7, 90 / len(columns)))
    top = np.nanmax(grid, initial=10 * _LEAST_KL)
    scale = LogNorm(np.clip(np.nanmin(grid, initial=top), top / 1e4, top / 2), top)
    image = axes.imshow(grid, aspect="auto", cmap="Wistia", norm=scale)
    axes.set_xticks(range(len(columns)), map(printable, columns), rotation=40, ha="right")
    axes.set_yticks(range(len(grid)), [*map(str, range(outside)), "other"], fontsize=7)
    _plain_decades(figure.colorbar(image, label=_AXES["cosine_distance" if is_encoder else "kl"]).long_axis)
    return figure


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, metadata={"Software": None})
    return buffer.getvalue()
