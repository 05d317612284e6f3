"""Checks that a vector is wired in where it says. A random direction passes all of these too."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.llamacpp.process import llamacpp_installed
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.errors import InputError
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.formats.vectors import RESIDUAL, Vector
from logitproof.graph.step import Step
from logitproof.model.model import ModelFiles, NativeModel, open_model
from logitproof.publish.convert import write_weights_alone
from logitproof.results.logits import logit_distance
from logitproof.steering.steerable import Steerable
from logitproof.verify.judges.faults import Change, Fault
from logitproof.verify.judges.judge import Judge
from logitproof.verify.judges.spans import spans_of
from logitproof.verify.tolerances import forward_profile

LEAST_CHANGE = threshold("steering.least_change")
_MOST_WEIGHTS_CONVERTED = 10**9


@dataclass(frozen=True)
class Canary:
    name: str
    passed: bool | None
    """This is None if the check could not be run."""
    value: float | None
    detail: str


def run_canaries(steerable: Steerable, model: ModelFiles, vector: Vector, token_ids: Sequence[int]) -> list[Canary]:
    first = min(vector.directions)

    def observed() -> tuple[Array, Array]:
        earlier = steerable.capture([token_ids], RESIDUAL, range(first))
        return steerable.probe([token_ids], every_position=True), np.array(list(earlier.values()))

    baseline, before = observed()
    with steerable.steered(replace(vector, alpha=0.0)):
        idle = observed()[0]
    with steerable.steered(vector):
        steered, earlier = observed()
    restored = observed()[0]
    zero, real, early, cleared = (
        float(np.abs(one - other).max())
        for one, other in ((idle, baseline), (steered, baseline), (earlier, before), (restored, baseline))
    )
    return [
        Canary("alpha_zero", zero == 0, zero, "With alpha 0, no logit changes."),
        Canary(
            "alpha_real", LEAST_CHANGE < real < np.inf, real, f"Logits stay finite and move by over {LEAST_CHANGE}."
        ),
        Canary("before_layer", early == 0, early, f"Nothing changes before block {first}."),
        Canary(
            "cleared",
            restored.tobytes() == baseline.tobytes(),
            cleared,
            "Removing the vector restores the logits exactly.",
        ),
        llamacpp_canary(model, vector, token_ids, steered),
    ]


def llamacpp_canary(model: ModelFiles, vector: Vector, token_ids: Sequence[int], ours: Array) -> Canary:
    def skipped(reason: str) -> Canary:
        return Canary("llamacpp", None, None, f"The vector in llama.cpp: {reason}")

    if (vector.mode, vector.hook) != ("add", RESIDUAL):
        return skipped("it ignores GLP's keys, and would wrongly add this one to the residual.")
    if not isinstance(model, NativeModel) or not llamacpp_installed():
        return skipped("that needs a native family and the `llamacpp` extra.")
    if model.gguf:
        return _judged(model, vector, token_ids, ours) or skipped("it computes this model wrongly even without one.")
    if sum(np.prod(weight.shape) for weight in model.stored_weights().values()) > _MOST_WEIGHTS_CONVERTED:
        return skipped("a checkpoint this large is not converted for it. Calibrate the GGUF.")
    with tempfile.TemporaryDirectory() as folder:
        try:
            write_weights_alone(model, path := Path(folder, "model.gguf"))
        except InputError as error:
            return skipped(str(error))
        return llamacpp_canary(open_model(path), vector, token_ids, ours)


def _judged(model: NativeModel, vector: Vector, token_ids: Sequence[int], ours: Array) -> Canary | None:
    """Judges llama.cpp step by step, which works for a quantized file too. In float32, the logits must also agree."""

    def added(step: Step, *_: object) -> Change | None:
        shift = vector.directions.get(stage := model.graph.stage_of(step.tap))
        is_last = step is model.graph.by_stage[stage][-1]
        return Change(rework=lambda _, x: x + vector.alpha * shift) if is_last and shift is not None else None

    def agrees(engine: LlamaCppBackend, *faults: Fault) -> bool:
        judge, reference = Judge(engine), NumpyBackend(model)
        spans = spans_of(engine, "", token_ids)
        return all([each.within_limit for span in spans for each in judge.judge(reference, span, faults)])  # noqa: C419

    with LlamaCppBackend(model) as engine:
        engine.runner.control = {layer: vector.alpha * each for layer, each in vector.directions.items()}
        gap = float(logit_distance(ours, engine.logits(token_ids)).logprob_error.max())
        exact = all(engine.precision(tap) == "float32" for tap in engine.taps())
        passed = agrees(engine, Fault("", "", added)) and (not exact or gap <= forward_profile().logprob_limit)
        engine.runner.control = {}
        if not passed and not agrees(engine):
            return None
    whole = ", and gives our log-probabilities" if exact else ", within this file's rounding"
    return Canary("llamacpp", passed, gap, f"llama.cpp adds it at the same block{whole}.")
