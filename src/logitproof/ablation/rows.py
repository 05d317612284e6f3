"""Sums up each component's effects as a row of means and intervals, for the JSON and for the table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from logitproof.ablation.components import Component
from logitproof.ablation.sweep.readout import Effects
from logitproof.results.measures import MEASURE_NAMES, SIGNED_MEASURE, measure_of

ComponentRow = dict[str, Any]

_RESAMPLES = 1000


def component_rows(components: Sequence[Component], effects: Effects, predictions: Sequence[int]) -> list[ComponentRow]:
    """Takes the number of measured predictions of each prompt. Each of them counts alike.

    An interval resamples whole prompts, whose positions are not independent.
    """
    by_prediction = {"kl": effects.kl, "logit_l2": effects.logit_l2, "flip_rate": effects.flipped}
    by_prompt = {"cosine_distance": effects.cosine_distance, SIGNED_MEASURE: effects.logit_diff_change}
    count = len(predictions)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES).astype(np.float64)
    rows = [_named_row(each, exact=True) for each in components]
    for key, values in (by_prediction | by_prompt).items():
        sizes = predictions if key in by_prediction else [1] * count
        starts, weights = np.cumsum([0, *sizes[:-1]]), draws / (draws @ sizes)[:, None]
        for row, own in zip(rows, values, strict=True) if values.size else ():
            sums = np.add.reduceat(own, starts, dtype=np.float64)
            row[key] = float(sums.sum() / sum(sizes))
            row[f"{key}_interval"] = np.quantile(weights @ sums, [0.025, 0.975]).tolist() if count > 1 else None
    return rows


def with_estimates(exact: Mapping[Component, ComponentRow], estimates: Mapping[Component, float]) -> list[ComponentRow]:
    """Makes a row for every candidate. An unmeasured one has its estimate as the measure, and no other figure."""
    blank = dict.fromkeys(next(iter(exact.values())))
    return [
        (exact.get(each) or blank | _named_row(each, exact=False) | {measure_of(blank): value}) | {"estimate": value}
        for each, value in estimates.items()
    ]


def table_of(rows: Sequence[ComponentRow], first_title: str) -> list[tuple[str, ...]]:
    measure = measure_of(rows[0])
    number = "{:+.3g}" if measure == SIGNED_MEASURE else "{:.3g}"
    further = {
        "kl": {"logit L2": "{logit_l2:.4g}", "flips": "{flip_rate:.1%}"},
        SIGNED_MEASURE: {"KL": "{kl:.3g}", "flips": "{flip_rate:.1%}"},
    }.get(measure, {})

    def cells(row: ComponentRow) -> tuple[str, ...]:
        interval = " to ".join(map(number.format, row[f"{measure}_interval"] or ()))
        return row["name"], number.format(row[measure]), interval, *(form.format(**row) for form in further.values())

    return [(first_title, MEASURE_NAMES[measure], "95% interval", *further), *map(cells, rows)]


def _named_row(component: Component, exact: bool) -> ComponentRow:
    index = component.sites[0].index if component.kind in ("head", "expert", "neuron") else None
    return {"name": component.name, "kind": component.kind, "layer": component.layer, "index": index, "exact": exact}
