"""A result as one HTML page, with no script and nothing to fetch."""

import base64
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import jinja2

from logitproof.graph.taps import layer_of, role_of
from logitproof.report.printable import printable
from logitproof.report.terminal import INCONCLUSIVE, title_of
from logitproof.results.comparison import Comparison, share
from logitproof.results.result import CheckResult
from logitproof.verify.tolerances import noise_floor

_MAPS = {
    "The engine's intermediate tensors (taps)": ("step", "span"),
    "The file's weights": ("weight",),
}
_CURVES = {
    "engine.share_of_limit": "The engine's worst tap, as a share of its limit",
    "engine.kl": "KL of the engine from the reference",
    "file.kl": "KL of the file from its source",
}
_PLOT_WIDTH, _PLOT_HEIGHT, _ZERO_GAP, _DECADES = 600, 150, 16, 12
_OUTSIDE = {"embed": "embedding", "final_norm": "head", "logits": "head"}


@dataclass(frozen=True)
class _Cell:
    level: str
    text: str
    hint: str


@cache
def _page() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("logitproof.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    return environment.get_template("report.html.jinja", globals={"title_of": title_of, "inconclusive": INCONCLUSIVE})


def render_html(title: str, result: CheckResult, images: Mapping[str, bytes]) -> str:
    compared = {name: [each for each in result.comparisons if each.kind in kinds] for name, kinds in _MAPS.items()}
    # A map that shows a fault comes first.
    names = sorted(compared, key=lambda name: all(each.within_limit for each in compared[name]))
    maps = {name: _error_map(compared[name]) for name in names}
    plots = {
        name: _plot(result.curves[key], key.endswith("limit")) for key, name in _CURVES.items() if key in result.curves
    }
    encoded = {name: base64.b64encode(png).decode() for name, png in images.items()}
    return _page().render(
        title=title, result=result, images=encoded, maps=maps, plots=plots, width=_PLOT_WIDTH, height=_PLOT_HEIGHT
    )


def _error_map(comparisons: Iterable[Comparison]) -> dict[str, Any] | None:
    """Lays out the worst comparison of each tap, over all prompts, experts and biases."""
    worst: dict[tuple[str, str], Comparison] = {}
    for each in comparisons:
        layer, role = layer_of(each.tap), role_of(each.tap)
        place = _OUTSIDE.get(role, "other") if layer is None else f"blk.{layer}", role
        worst[place] = max(worst.get(place, each), each, key=lambda one: (not one.within_limit, one.share_of_limit))
    # Comparisons come in the order of computation. A role that only a later block has follows its neighbour there.
    roles: list[str] = []
    for before, role in pairwise(["", *(role for _, role in worst)]):
        if role not in roles:
            roles.insert(roles.index(before) + 1 if before and role not in _OUTSIDE else len(roles), role)
    rows = sorted(dict.fromkeys(row for row, _ in worst), key=_row_order)
    cells = {row: [_cell(worst[row, role]) if (row, role) in worst else None for role in roles] for row in rows}
    return {"roles": roles, "rows": cells} if worst else None


def _row_order(row: str) -> float:
    return {"embedding": -1, "head": math.inf}.get(row, layer_of(row + ".") or 0)


def _cell(comparison: Comparison) -> _Cell:
    floor = noise_floor(comparison.profile)
    multiple = share(comparison.error, floor)
    if not comparison.within_limit:
        level = "far" if comparison.share_of_limit > 100 else "over"
    else:
        level = "doubtful" if comparison.doubtful else "above" if multiple > 1 else "floor"
    text = (
        "∞" if math.isinf(multiple) else f"{multiple:.1f}" if multiple < 10 else f"{multiple:.0e}".replace("e+0", "e")
    )
    hint = f"{comparison.tap}: error {comparison.error:.2g}, noise floor {floor:.2g}, limit {comparison.limit:.2g}"
    return _Cell(level, text, f"{hint} ({comparison.profile})")


def _plot(curves: dict[str, dict[int, float]], has_limit: bool) -> dict[str, Any]:
    """Places the points on a logarithmic scale. Zero has a line of its own below it, and infinity lies on its top."""
    values = [value for curve in curves.values() for value in curve.values()]
    on_scale = [value for value in values if 0 < value < math.inf]
    if has_limit or any(not value < math.inf for value in values):
        on_scale.append(1.0)
    top = math.floor(math.log10(max(on_scale, default=1))) + 1
    bottom = max(math.floor(math.log10(min(on_scale, default=1))), top - _DECADES)
    last = max(1, *(max(curve) for curve in curves.values()))
    has_zero = any(value <= 0 for value in values)
    scale_height = _PLOT_HEIGHT - _ZERO_GAP if has_zero else _PLOT_HEIGHT

    def height(value: float) -> float:
        if value <= 0:
            return _PLOT_HEIGHT
        decade = max(math.log10(value), bottom) if value < math.inf else top
        return round(scale_height * (top - decade) / (top - bottom), 1)

    decades = range(top, bottom - 1, -max(1, (top - bottom) // 4)) if on_scale else ()
    y_ticks = [(f"1e{decade}", height(10.0**decade)) for decade in decades]
    if has_zero:
        y_ticks.append(("0", height(0)))
    return {
        "lines": {
            prompt: [(round(_PLOT_WIDTH * at / last, 1), height(value)) for at, value in sorted(curve.items())]
            for prompt, curve in list(curves.items())[:8]
        },
        "hidden": max(len(curves) - 8, 0),
        "y_ticks": y_ticks,
        "x_ticks": [
            (at, round(_PLOT_WIDTH * at / last, 1)) for at in sorted({round(last * step / 5) for step in range(6)})
        ],
        "limit": height(1) if has_limit else None,
    }
