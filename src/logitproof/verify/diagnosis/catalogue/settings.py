"""The wrong settings that each operator lists for itself, as faults."""

from collections.abc import Iterator
from functools import partial

from logitproof.graph.step import Mistake, Step
from logitproof.graph.weights import Weights
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.diagnosis.faults import Change, Fault, with_settings


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    faults: dict[tuple[str, str], Fault] = {}
    for step in symptom.steps:
        # A tap that the engine showed has the width that the model gives it.
        may_reshape = all(reader in symptom.steps for reader in symptom.model.graph.readers[step.tap])
        for mistake in step.op.mistakes():
            if may_reshape or not mistake.reshapes:
                fault = Fault(mistake.cause, mistake.claim, partial(_made, mistake, step.role), guesses=mistake.guesses)
                faults.setdefault((mistake.claim, repr(mistake.settings)), fault)
    return iter(faults.values())


def _made(mistake: Mistake, role: str, step: Step, _: Weights, value: float) -> Change | None:
    settings = {mistake.fitted: value} if mistake.fitted else mistake.settings
    return with_settings(
        step, **{name: each for name, each in settings.items() if step.role == role or step.op.shares(name)}
    )
