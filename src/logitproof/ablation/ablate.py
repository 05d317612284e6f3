"""An ablation sweep, and what each component comes to over all positions."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from logitproof.ablation.checks import AblateSettings
from logitproof.ablation.components import KINDS, PLURALS, Component, neuron_taps, select_components
from logitproof.ablation.device_parity import device_parity
from logitproof.ablation.estimates import estimate
from logitproof.ablation.explain import POSITIONS, TOKENS
from logitproof.ablation.screening import candidates, screen
from logitproof.ablation.sweep.engine import SweepOutcome, sweep
from logitproof.ablation.sweep.readout import Effects
from logitproof.engines.probes import load_probes
from logitproof.engines.streamed.device import Device
from logitproof.errors import InputError
from logitproof.formats.files import sha256_text
from logitproof.formats.sizes import format_size
from logitproof.model.model import NativeModel
from logitproof.model.source_tokenizer import source_tokenizer
from logitproof.model.subject import Subject
from logitproof.model.vocabulary import read_vocabulary
from logitproof.results.measures import MEASURE_NAMES, measure_of
from logitproof.results.result import CheckResult
from logitproof.verify.devices import require_passed

BUILT_IN_TOKENS = 64
NEURONS = "neuron_estimates"
_RESAMPLES, _LISTED = 1000, 20


def ablate(subject: Subject, settings: AblateSettings, resume_path: Path | None) -> CheckResult:
    model, device = subject.model, Device(settings.device, settings.tf32)
    budget = settings.memory
    components = select_components(model.graph, settings.components)
    if subject.source and subject.source.extent.vocab_size < model.extent.vocab_size:
        raise InputError(f"{subject.source.path} is another model than {model.path}: its vocabulary is smaller")
    room = settings.max_tokens if settings.prompts else min(settings.max_tokens, BUILT_IN_TOKENS)
    probes = load_probes(settings.prompts, model, subject.source, room)
    prompts = list(probes.token_ids.values())
    result = CheckResult(attachments={"prompts": probes.identities})
    if device.is_cuda:
        require_passed(parity := device_parity(model, settings.device, budget))
        result.metrics |= parity.metrics
        result.summary.append(f"{parity.headline}{', with TF32 off' * settings.tf32}.")
    by_mean = settings.ablation == "mean"

    def swept(branches: list[Component]) -> SweepOutcome:
        # Each round of a screening has a place of its own to resume from.
        place = resume_path and resume_path.with_name(sha256_text(" ".join(each.name for each in branches)))
        return sweep(model, prompts, branches, device, by_mean=by_mean, budget=budget, resume_path=place)

    estimates: dict[Component, float] = {}
    if settings.top:
        taps = neuron_taps(model.graph) if "neuron" in settings.components else {}
        found = estimate(model, prompts, components, taps, device, by_mean=by_mean, budget=budget)
        result.arrays |= {NEURONS: found.neurons} if taps else {}
        count = len(components) + sum(map(len, found.neurons.values()))
        screening = screen(estimates := candidates(model.graph, components, found, settings.top), settings.top, swept)
        components, outcome = screening.measured, screening.outcome
    else:
        count, outcome = len(components), swept(components)

    rows = component_rows(components, outcome.effects, [len(prompt) for prompt in prompts])
    measures = [measure for measure in MEASURE_NAMES if measure in rows[0]]
    ranked = sorted(rows, key=lambda row: -row[measures[0]])
    listed = _with_estimates(dict(zip(components, rows, strict=True)), estimates, measures[0]) or rows
    measured = f", of which {len(rows):,} were measured and the others estimated" * (len(rows) < count)
    result.headline = (
        f"{settings.ablation} ablation of {count:,} components{measured}; {ranked[0]['name']} matters most"
    )
    result.details = {"components": listed, "device": device.name, "measure": measures[0]}
    columns = ("component", MEASURE_NAMES[measures[0]], "95% interval", *("logit L2", "flips") * (measures[0] == "kl"))
    result.table = [columns, *map(_listed, ranked[: settings.top or _LISTED])]
    result.arrays[POSITIONS] = outcome.effects.arrays()
    result.attachments[TOKENS] = _token_texts(subject.source or model, prompts, outcome.effects)
    result.metrics |= {
        "components": count,
        **({"measured_components": len(rows)} if settings.top else {}),
        "tokens": probes.tokens,
        **{f"max_{measure}": max(row[measure] for row in rows) for measure in measures},
        "waves": outcome.waves,
        "resumed_share": outcome.resumed_share,
        "peak_memory_bytes": outcome.peak_bytes,
    }
    # The few that a screening measures say nothing of a kind's mean, or of each block.
    for kind, measure in product(KINDS * (len(rows) == count), measures):
        if own := [row for row in rows if row["kind"] == kind]:
            result.metrics[f"{kind}.mean_{measure}"] = float(np.mean([row[measure] for row in own]))
            by_layer = [[row[measure] for row in own if row["layer"] == layer] for layer in range(model.extent.layers)]
            result.layer_metrics[f"{kind}.{measure}"] = [max(values, default=np.nan) for values in by_layer]
    notes = {
        f"These are the {_LISTED} largest; --json has all.": len(rows) > _LISTED and not settings.top,
        "The table's figures are exact. A component whose estimate was far too low may be missing from it.": measured,
        f"Ran {probes.described} on {device.name}, with at most {format_size(outcome.peak_bytes)} of memory.": True,
        f"To fit in memory it took {outcome.waves} rounds (waves), each of which read the weights again.": outcome.waves
        > 1,
        f"Resumed an interrupted sweep at {outcome.resumed_share:.0%}.": outcome.resumed_share > 0,
        "An interval needs more than one prompt.": len(prompts) == 1,
        **{
            f"The model has no {PLURALS[kind]}.": kind in settings.components
            and all(x["kind"] != kind for x in listed)
            and not (kind == "neuron" and neuron_taps(model.graph))
            for kind in KINDS
        },
    }
    result.summary += [note for note, applies in notes.items() if applies] + probes.left_out
    return result


def component_rows(components: Sequence[Component], effects: Effects, lengths: Sequence[int]) -> list[dict[str, Any]]:
    """Every position counts alike, and so does every prompt's vector.

    An interval resamples whole prompts, whose positions are not independent.
    """
    count, by_token = len(lengths), {"kl": effects.kl, "logit_l2": effects.logit_l2, "flip_rate": effects.flipped}
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES).astype(np.float64)
    rows = [_row(each, exact=True) for each in components]
    for key, values in (by_token | {"cosine_distance": effects.cosine_distance}).items():
        sizes = lengths if key in by_token else [1] * count
        starts, weights = np.cumsum([0, *sizes[:-1]]), draws / (draws @ sizes)[:, None]
        for row, own in zip(rows, values, strict=True) if values.size else ():
            sums = np.add.reduceat(own, starts, dtype=np.float64)
            row[key] = float(sums.sum() / sum(sizes))
            row[f"{key}_interval"] = np.quantile(weights @ sums, [0.025, 0.975]).tolist() if count > 1 else None
    return rows


def _row(component: Component, exact: bool) -> dict[str, Any]:
    index = component.sites[0].index if component.kind in ("head", "expert", "neuron") else None
    return {"name": component.name, "kind": component.kind, "layer": component.layer, "index": index, "exact": exact}


def _with_estimates(
    exact: Mapping[Component, dict[str, Any]], estimates: Mapping[Component, float], measure: str
) -> list[dict[str, Any]]:
    """A row for every candidate. One that was not measured has its estimate as the measure, and no other figure."""
    blank = dict.fromkeys(next(iter(exact.values())))
    return [
        (exact.get(each) or blank | _row(each, exact=False) | {measure: value}) | {"estimate": value}
        for each, value in estimates.items()
    ]


def _listed(row: dict[str, Any]) -> tuple[str, ...]:
    measure = measure_of(row)
    interval = "{:.3g} to {:.3g}".format(*ends) if (ends := row[f"{measure}_interval"]) else ""
    of_logits = (f"{row['logit_l2']:.4g}", f"{row['flip_rate']:.1%}") if measure == "kl" else ()
    return row["name"], f"{row[measure]:.3g}", interval, *of_logits


def _token_texts(model: NativeModel, prompts: Sequence[Sequence[int]], effects: Effects) -> dict[int, str]:
    """So that `explain` needs no model."""
    try:
        tokenizer = None if model.gguf else source_tokenizer(model)
    except InputError:
        return {}
    vocabulary = read_vocabulary(model.gguf) if model.gguf else tokenizer and tokenizer.vocabulary
    used = np.unique(np.concatenate([*prompts, effects.top_token])).tolist()
    return {token: vocabulary.spell([token]) for token in used} if vocabulary else {}
