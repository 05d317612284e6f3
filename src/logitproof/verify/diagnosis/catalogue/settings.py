"""The wrong settings that each operator lists for itself, as faults."""

from collections.abc import Iterator
from functools import partial

from logitproof.graph.operators import Add
from logitproof.graph.step import Mistake, Step
from logitproof.graph.weights import Weights
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.judges.faults import Change, Fault, with_settings


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    faults: dict[tuple[str, str, str | None], Fault] = {}
    for step in symptom.steps:
        # A tap that the engine showed has the width that the model gives it.
        may_reshape = all(reader in symptom.steps for reader in symptom.model.graph.readers[step.tap])
        for mistake in step.op.mistakes():
            if may_reshape or not mistake.reshapes:
                fault = Fault(mistake.cause, mistake.claim, partial(_made, mistake, step), guesses=mistake.guesses)
                is_shared = all(map(step.op.shares, [mistake.fitted] if mistake.fitted else mistake.settings))
                faults.setdefault((mistake.claim, repr(mistake.settings), None if is_shared else step.role), fault)
    return iter(faults.values())


def _made(mistake: Mistake, origin: Step, step: Step, _: Weights, value: float) -> Change | None:
    """Plants the mistake in the steps like `origin` in every block, and in those that share the setting with it."""
    settings = {mistake.fitted: value} if mistake.fitted else mistake.settings
    # Granite's multiplier is one setting for both of a block's additions.
    is_alike = (
        step.op == origin.op
        if isinstance(step.op, Add)
        else (step.role, type(step.op)) == (origin.role, type(origin.op))
    )
    # A map of heads fits only the blocks that have the same heads.
    if "head_map" in settings and getattr(step.op, "head_map", None) != getattr(origin.op, "head_map", None):
        return None
    reached = (name for name in settings if is_alike or (origin.op.shares(name) and step.op.shares(name)))
    return with_settings(step, **{name: settings[name] for name in reached})
