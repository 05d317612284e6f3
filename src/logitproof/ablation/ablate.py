"""Runs an ablation sweep, and makes its result."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from logitproof.ablation.components import KINDS, PLURALS, Component, neuron_taps, select_components
from logitproof.ablation.device_parity import device_parity
from logitproof.ablation.estimates import estimate
from logitproof.ablation.explain import POSITIONS, TOKENS
from logitproof.ablation.greedy import remove_greedily
from logitproof.ablation.rows import ComponentRow, component_rows, table_of, with_estimates
from logitproof.ablation.screening import candidates, screen
from logitproof.ablation.settings import AblateSettings
from logitproof.ablation.sweep.engine import SweepOutcome, sweep
from logitproof.ablation.sweep.readout import Effects
from logitproof.ablation.task import Task, read_task
from logitproof.engines.probes import Probes, load_probes, open_tokenizer
from logitproof.engines.streamed.device import Device
from logitproof.errors import InputError
from logitproof.formats.files import sha256_text
from logitproof.formats.sizes import format_size
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.model.source_tokenizer import source_tokenizer
from logitproof.model.subject import GenericSubject, Subject
from logitproof.model.vocabulary import Vocabulary, read_vocabulary
from logitproof.results.measures import MEASURE_NAMES, measure_of
from logitproof.results.result import CheckResult
from logitproof.verify.devices import require_passed

if TYPE_CHECKING:
    from logitproof.ablation.any_family import NetworkSweeper

BUILT_IN_TOKENS = 64
NEURONS = "neuron_estimates"
_LISTED = 20


def ablate(subject: Subject | GenericSubject, settings: AblateSettings, resume_path: Path | None) -> CheckResult:
    model = subject.model
    runner = _runner(subject, settings)
    graph = runner.graph if isinstance(runner, NativeModel) else runner.outline
    device = Device(settings.device, tf32=settings.tf32, memory=settings.memory)
    components = select_components(graph, settings.components)
    if settings.greedy and settings.greedy > len(components):
        raise InputError(f"--greedy {settings.greedy} asks for more than the {len(components)} components chosen")
    if subject.source and subject.source.extent.vocab_size < model.extent.vocab_size:
        raise InputError(f"{subject.source.path} is another model than {model.path}: its vocabulary is smaller")
    probes, task, vocabulary = _read_prompts(subject, settings)
    result = CheckResult(attachments={"prompts": probes.identities})
    if not isinstance(runner, NativeModel):
        result.summary += runner.notes
    elif device.is_cuda:
        require_passed(parity := device_parity(runner, settings.device, memory=settings.memory))
        result.metrics |= parity.metrics
        result.summary.append(f"{parity.headline}{', with TF32 off' if settings.tf32 else ''}.")
    outcomes: list[SweepOutcome] = []

    def swept(branches: list[Component]) -> SweepOutcome:
        # Each round of a screening or of a greedy removal has a place of its own to resume from.
        place = resume_path and resume_path.with_name(sha256_text(" ".join(each.name for each in branches)))
        if isinstance(runner, NativeModel):
            outcomes.append(sweep(runner, task, branches, device, resume_path=place))
        else:
            outcomes.append(runner.sweep(task, branches, device))
        return outcomes[-1]

    count, estimates = len(components), dict[Component, float]()
    taps = neuron_taps(graph) if "neuron" in settings.components else {}
    if settings.top:
        assert isinstance(runner, NativeModel)
        found = estimate(runner, task, components, taps, device)
        result.arrays |= {NEURONS: found.neurons} if taps else {}
        count += sum(map(len, found.neurons.values()))
        screening = screen(estimates := candidates(runner.graph, components, found, settings.top), settings.top, swept)
        components, outcome = screening.measured, screening.outcome
    else:
        outcome = swept(components)

    rows = component_rows(components, outcome.effects, task.predictions)
    measure = measure_of(rows[0])
    ranked = sorted(rows, key=lambda row: -abs(row[measure]))
    listed = with_estimates(dict(zip(components, rows, strict=True)), estimates) or rows
    measured = f", of which {len(rows):,} were measured and the others estimated" if len(rows) < count else ""
    result.headline = f"{task.ablation} ablation of {count:,} components{measured}; {ranked[0]['name']} matters most"
    result.details = {"components": listed, "device": device.name, "measure": measure, "positions": task.positions}
    result.table = table_of(ranked[: settings.top or _LISTED], "component")
    result.arrays[POSITIONS] = outcome.effects.arrays()
    # The run keeps its tokens' texts, so that `explain` needs no model.
    vocabulary = vocabulary or _vocabulary_of(subject.source or model)
    shown = np.unique(np.concatenate([*task.prompts, outcome.effects.top_token])).tolist()
    result.attachments[TOKENS] = {token: vocabulary.spell([token]) for token in shown} if vocabulary else {}
    result.metrics |= {"components": count, "tokens": probes.tokens}
    _add_figures(result, rows, graph.layers, is_complete=len(rows) == count)
    if task.answers:
        _add_answers(result, outcome.effects)
    if settings.top:
        result.metrics["measured_components"] = len(rows)
    elif settings.greedy:
        removed, curve = remove_greedily(graph, components, outcome, settings.greedy, swept)
        _add_curve(result, component_rows(removed, curve.effects, task.predictions), settings.greedy)
    elif len(rows) > _LISTED:
        result.summary.append(f"These are the {_LISTED} largest; --json has all.")

    waves, peak = max(each.waves for each in outcomes), max(each.peak_bytes for each in outcomes)
    resumed = max(each.resumed_share for each in outcomes)
    result.metrics |= {"waves": waves, "resumed_share": resumed, "peak_memory_bytes": peak}
    absent = set(settings.components) - {row["kind"] for row in listed} - ({"neuron"} if taps else set())
    notes = {
        "The table's figures are exact. A component whose estimate was far too low may be missing from it.": measured,
        f"Ran {probes.described} on {device.name}, with at most {format_size(peak)} of memory.": True,
        "Only the last prediction of each prompt counts.": task.positions == "last",
        f"To fit in memory it took {waves} rounds (waves), each of which read the weights again.": waves > 1,
        f"Resumed an interrupted sweep at {resumed:.0%}.": resumed > 0,
        "An interval needs more than one prompt.": len(task.prompts) == 1,
        **{f"The model has no {PLURALS[kind]}.": kind in absent for kind in KINDS},
    }
    result.summary += [note for note, applies in notes.items() if applies] + probes.left_out
    return result


def _runner(subject: Subject | GenericSubject, settings: AblateSettings) -> "NativeModel | NetworkSweeper":
    if isinstance(subject.model, NativeModel):
        return subject.model
    # Importing transformers takes seconds, and a good part of a small memory budget.
    from logitproof.ablation.any_family import NetworkSweeper

    return NetworkSweeper(subject.model, subject.source, settings)


def _read_prompts(
    subject: Subject | GenericSubject, settings: AblateSettings
) -> tuple[Probes, Task, Vocabulary | None]:
    """Also returns the tokenizer's vocabulary, if the prompts needed one."""
    room = settings.max_tokens if settings.prompts else min(settings.max_tokens, BUILT_IN_TOKENS)
    with ExitStack() as stack:
        get_tokenizer = cache(partial(open_tokenizer, subject.model, subject.source, stack))
        probes = load_probes(settings.prompts, subject.model, subject.source, room, get_tokenizer)
        task = read_task(subject, probes, get_tokenizer, settings.ablation, settings.positions)
        if not (get_tokenizer.cache_info().currsize and (tokenizer := get_tokenizer())):
            return probes, task, None
    # Spelling a token needs no merges, which would take megabytes throughout the sweep.
    return probes, task, tokenizer.vocabulary.model_copy(update={"merges": []})


def _vocabulary_of(model: ModelFiles) -> Vocabulary | None:
    """Reads the vocabulary if it can. Prompts of token ids are swept even without one."""
    if model.gguf:
        return read_vocabulary(model.gguf)
    with suppress(InputError):
        if tokenizer := source_tokenizer(model):
            return tokenizer.vocabulary
    return None


def _add_figures(result: CheckResult, rows: Sequence[ComponentRow], layers: int, is_complete: bool) -> None:
    """Adds the largest effects, with their signs. The few that a screening measures say nothing of a kind's mean."""
    measures = [measure for measure in MEASURE_NAMES if measure in rows[0]]
    result.metrics |= {f"max_{measure}": max((row[measure] for row in rows), key=abs) for measure in measures}
    for kind, measure in product(KINDS if is_complete else (), measures):
        if own := [row for row in rows if row["kind"] == kind]:
            result.metrics[f"{kind}.mean_{measure}"] = float(np.mean([row[measure] for row in own]))
            by_layer = [[row[measure] for row in own if row["layer"] == layer] for layer in range(layers)]
            result.layer_metrics[f"{kind}.{measure}"] = [max(each, key=abs, default=np.nan) for each in by_layer]


def _add_answers(result: CheckResult, effects: Effects) -> None:
    """Says how well the intact model does the task, without which the changes mean little."""
    leads, others = effects.logit_diff, effects.counterfactual_logit_diff
    result.metrics |= {"logit_diff": float(leads.mean()), "answer_preferred": float((leads > 0).mean())}
    result.summary.append(
        f"The intact model puts the answer above the wrong answer on {(leads > 0).sum()} of {len(leads)} prompts. "
        f"Its mean logit difference is {leads.mean():+.3g}."
    )
    if others.size:
        result.metrics["counterfactual_logit_diff"] = float(others.mean())
        result.summary[-1] += f" On the counterfactuals it is {others.mean():+.3g}."


def _add_curve(result: CheckResult, curve: Sequence[ComponentRow], asked: int) -> None:
    """Puts a greedy removal in the place of the ranking. Each row has the effect of all removals up to its own."""
    measure = measure_of(curve[0])
    result.details["greedy"] = curve
    result.table = table_of(curve, "removed, in order")
    result.metrics[f"greedy.{measure}"] = total = curve[-1][measure]
    result.headline = f"greedy removal of {len(curve)} components; {MEASURE_NAMES[measure]} {total:.3g} in all"
    result.summary.append("Each row measures the model without that component and all above it.")
    if len(curve) < asked:
        result.summary.append(f"It stopped short of {asked}, because all other components lie inside these.")
