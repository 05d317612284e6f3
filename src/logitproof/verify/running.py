"""Runs the prompts for both legs. The legs share the file's logits, so they take a few prompts at a time."""

from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import dataclass

from logitproof.engines.base import Backend
from logitproof.engines.probes import Probes
from logitproof.engines.reference import Reference
from logitproof.engines.spool import Spool
from logitproof.model.subject import GenericSubject, Subject
from logitproof.progress import progress_bar
from logitproof.verify.engine.coverage import boundaries
from logitproof.verify.engine.declarations import with_advice
from logitproof.verify.engine.held_model import held_model
from logitproof.verify.engine.leg import EngineLeg
from logitproof.verify.engine.references.base import ReferenceModel
from logitproof.verify.engine.references.steps import StepsReference
from logitproof.verify.engine.text_handling import compare_text_handling, other_file
from logitproof.verify.file.passes import FilePasses, ReferencePasses
from logitproof.verify.legs import LegReport, Legs, PromptOutputs, joined


@dataclass(frozen=True)
class RunPlan:
    passes: FilePasses | None
    """The file leg's forward passes, or None if no prompt can be run."""
    reference: ReferenceModel | None
    """What judges the engine, or None if nothing can."""
    engine_notes: LegReport
    """What is known of the engine before it computes anything."""


def plan_with_steps(
    subject: Subject,
    arithmetic: Reference,
    engine: Backend | None,
    probes: Probes,
    stored: LegReport,
    allow: Collection[str],
    passes: FilePasses | None = None,
) -> RunPlan:
    """Takes our own steps as the reference. `arithmetic` runs them, and `stored` is the file leg's report so far."""
    passes = passes or ReferencePasses(arithmetic, subject.source, probes)
    if engine is None:
        return RunPlan(passes, None, LegReport())
    if wrong_model := other_file(engine):
        return RunPlan(passes, None, wrong_model)
    notes = compare_text_handling(engine, subject.source, probes, stored)
    if engine.lacks:
        return RunPlan(passes, None, notes)
    held = held_model(engine, arithmetic, subject.source, stored, probes)
    return RunPlan(passes, StepsReference(engine, arithmetic, held, allow), notes)


def run_prompts(subject: Subject | GenericSubject, plan: RunPlan, probes: Probes, stored: LegReport) -> Legs:
    passes, reference = plan.passes, plan.reference
    if passes is None:
        return Legs(stored, plan.engine_notes)
    leg = EngineLeg(reference, boundaries(subject.model, subject.source), probes) if reference else None
    own_prompts = leg.engine.own_prompts if leg else {}
    engine_tokens = sum(map(len, (own_prompts or probes.token_ids).values())) if leg else 0
    with progress_bar("Running prompts", (passes.tokens + engine_tokens) * len(subject.model.extent.stages)) as advance:
        for group in passes.groups():
            outputs = passes.run(group, advance)
            if leg and not own_prompts:
                with ExitStack() as spools:
                    if isinstance(subject, Subject) and subject.model.weights.is_large:
                        outputs = {prompt: _on_disk(each, spools) for prompt, each in outputs.items()}
                    leg.run(group, advance, outputs)
        if leg:
            leg.run(own_prompts, advance)
            leg.run_other_ways()
    file, ran = passes.report(stored), probes.with_ids(own_prompts)
    if leg is None:
        return Legs(file, plan.engine_notes, ran)
    computed = with_advice(leg.report(file), leg, file)
    file = leg.reference.file_leg(file, computed)
    # Another model has another template and tokenizer too, which are then no findings of their own.
    is_other_model = "wrong_model" in leg.reference.causes()
    return Legs(file, computed if is_other_model else joined(plan.engine_notes, computed), ran)


def _on_disk(outputs: PromptOutputs, spools: ExitStack) -> PromptOutputs:
    """A prompt's logits are needed only once the engine has run it, and until then the engine needs the memory."""
    spool = spools.enter_context(closing(Spool(is_large=True)))
    for tap, values in outputs.taps.items():
        spool.add(tap, values)
    return PromptOutputs(spool, outputs.rows)
