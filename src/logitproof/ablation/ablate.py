"""An ablation sweep, and what each component comes to over all positions."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from logitproof.ablation.checks import AblateSettings
from logitproof.ablation.components import KINDS, Component, select_components
from logitproof.ablation.device_parity import device_parity
from logitproof.ablation.explain import POSITIONS, TOKENS
from logitproof.ablation.sweep.device import Device
from logitproof.ablation.sweep.engine import sweep
from logitproof.ablation.sweep.readout import Effects
from logitproof.engines.probes import load_probes
from logitproof.errors import InputError, LogitproofError
from logitproof.formats.sizes import format_size
from logitproof.model.model import NativeModel
from logitproof.model.source_tokenizer import source_tokenizer
from logitproof.model.subject import Subject
from logitproof.model.vocabulary import read_vocabulary
from logitproof.results.result import CheckResult

BUILT_IN_TOKENS = 64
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
        parity = device_parity(model, settings.device, budget)
        if parity.findings:
            raise LogitproofError(f"{parity.headline}, so nothing was swept. {parity.findings[0].detail}")
        result.metrics |= parity.metrics
        result.summary.append(f"{parity.headline}{', with TF32 off' * settings.tf32}.")
    by_mean = settings.ablation == "mean"
    outcome = sweep(model, prompts, components, device, by_mean=by_mean, budget=budget, resume_path=resume_path)

    rows = component_rows(components, outcome.effects, [len(prompt) for prompt in prompts])
    ranked = sorted(rows, key=lambda row: -row["kl"])
    result.headline = f"{settings.ablation} ablation of {len(rows):,} components; {ranked[0]['name']} matters most"
    result.details = {"components": rows, "device": device.name}
    result.table = [("component", "KL", "95% interval", "logit L2", "flips"), *map(_listed, ranked[:_LISTED])]
    result.arrays[POSITIONS] = outcome.effects.arrays()
    result.attachments[TOKENS] = _token_texts(subject.source or model, prompts, outcome.effects)
    result.metrics |= {
        "components": len(rows),
        "tokens": probes.tokens,
        "max_kl": ranked[0]["kl"],
        "waves": outcome.waves,
        "resumed_share": outcome.resumed_share,
        "peak_memory_bytes": outcome.peak_bytes,
    }
    for kind in KINDS:
        if own := [row for row in rows if row["kind"] == kind]:
            result.metrics[f"{kind}.mean_kl"] = float(np.mean([row["kl"] for row in own]))
            by_layer = [[row["kl"] for row in own if row["layer"] == layer] for layer in range(model.extent.layers)]
            result.layer_metrics[f"{kind}.kl"] = [max(values, default=np.nan) for values in by_layer]
    notes = {
        f"These are the {_LISTED} largest; --json has all.": len(rows) > _LISTED,
        f"Ran {probes.described} on {device.name}, with at most {format_size(outcome.peak_bytes)} of memory.": True,
        f"It took {outcome.waves} waves, each of which read the weights again.": outcome.waves > 1,
        f"Resumed an interrupted sweep at {outcome.resumed_share:.0%}.": outcome.resumed_share > 0,
        "An interval needs more than one prompt.": len(prompts) == 1,
        "The model has no experts.": "expert" in settings.components and all(row["kind"] != "expert" for row in rows),
    }
    result.summary += [note for note, applies in notes.items() if applies] + probes.left_out
    return result


def component_rows(components: Sequence[Component], effects: Effects, lengths: Sequence[int]) -> list[dict[str, Any]]:
    """Every position counts alike. An interval resamples whole prompts, whose positions are not independent."""
    starts, count = np.cumsum([0, *lengths[:-1]]), len(lengths)
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES).astype(np.float64)
    draws /= (draws @ lengths)[:, None]
    rows = []
    for number, component in enumerate(components):
        site = component.sites[0]
        row: dict[str, Any] = {"name": component.name, "kind": component.kind, "layer": component.layer}
        row["index"] = site.index if component.kind in ("head", "expert") else None
        for key, values in (("kl", effects.kl), ("logit_l2", effects.logit_l2), ("flip_rate", effects.flipped)):
            sums = np.add.reduceat(values[number], starts, dtype=np.float64)
            row[key] = float(sums.sum() / sum(lengths))
            row[f"{key}_interval"] = np.quantile(draws @ sums, [0.025, 0.975]).tolist() if count > 1 else None
        rows.append(row)
    return rows


def _listed(row: dict[str, Any]) -> tuple[str, ...]:
    interval = "{:.3g} to {:.3g}".format(*row["kl_interval"]) if row["kl_interval"] else ""
    return row["name"], f"{row['kl']:.3g}", interval, f"{row['logit_l2']:.4g}", f"{row['flip_rate']:.1%}"


def _token_texts(model: NativeModel, prompts: Sequence[Sequence[int]], effects: Effects) -> dict[int, str]:
    """So that `explain` needs no model."""
    try:
        tokenizer = None if model.gguf else source_tokenizer(model)
    except InputError:
        return {}
    vocabulary = read_vocabulary(model.gguf) if model.gguf else tokenizer and tokenizer.vocabulary
    used = np.unique(np.concatenate([*prompts, effects.top_token])).tolist()
    return {token: vocabulary.spell([token]) for token in used} if vocabulary else {}
