"""A span is what an engine showed from one point where its residual stream is known to the next.

The reference can run a span alone, on the engine's own inputs, as it is or with faults.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from logitproof.engines.base import Backend, Reference, Sample
from logitproof.engines.lockstep import streamed
from logitproof.formats.stored import Array
from logitproof.graph.taps import BLOCK_ROLES, EMBED_STAGE, HEAD_ROLES, STREAM, order_of, role_of
from logitproof.model.model import Model
from logitproof.results.comparison import Comparison
from logitproof.results.logits import log_probabilities
from logitproof.verify.diagnosis.faults import Fault, planted

Seen = Mapping[str, Array]
"""The stage's earlier taps by role, as the reference went on with them."""
Meet = Callable[[str, Array, Seen], Array]

# A server's float32 probabilities underflow not far below this.
_LEAST_LOG_PROBABILITY = -80.0
_MASKED_BELOW = -1e4


@dataclass(frozen=True)
class Span:
    prompt: str
    stages: range
    entering: Array
    """Token ids, or the engine's residual stream."""
    taps: dict[str, Array]
    """In the order of computation."""
    sample: Sample | None = None

    def positions(self, tap: str) -> Array:
        return self.sample.positions if self.sample and tap == "logits" else np.arange(len(self.entering))

    def as_shown(self, tap: str, value: Array) -> Array:
        """A tap of the reference, in the form in which the engine shows its own."""
        if self.sample and tap == "logits":
            value = value[self.sample.positions]
            if self.sample.token_ids is not None:
                value = np.take_along_axis(log_probabilities(value), self.sample.token_ids, axis=1)
                underflown = (value < _LEAST_LOG_PROBABILITY) & (self.taps[tap] < _LEAST_LOG_PROBABILITY)
                return np.where(underflown, 0, value)
        return value

    def shown(self, tap: str, expected: Array) -> Array:
        """The engine's tap, with whatever stands for minus infinity in it read as that."""
        value = self.taps[tap]
        if role_of(tap) == "scores" and np.isfinite(value[0, 0, -1]):
            return np.where((value < _MASKED_BELOW) & (expected == -np.inf), -np.inf, value)
        if self.sample and tap == "logits" and self.sample.token_ids is not None:
            return np.where((value < _LEAST_LOG_PROBABILITY) & (expected == 0), 0, value)
        return value

    def carried(self, tap: str, value: Array) -> Array:
        """What the reference goes on with."""
        return value if tap == "logits" else self.taps.get(tap, value)

    def opening(self, tokens: int) -> "Span":
        """The first tokens alone, which later ones cannot reach."""
        taps = {
            tap: values[:, :tokens, :tokens] if role_of(tap) in HEAD_ROLES else values[self.positions(tap) < tokens]
            for tap, values in self.taps.items()
        }
        sample = self.sample
        if sample:
            kept = sample.positions < tokens
            sample = Sample(sample.positions[kept], None if sample.token_ids is None else sample.token_ids[kept])
        return replace(self, entering=self.entering[:tokens], taps=taps, sample=sample)

    def untapped_steps(self, model: Model, tap: str) -> set[str]:
        """The tap and the steps behind it that the engine did not show, where its error must have arisen."""
        spec, found, pending = model.spec, set(), [tap]
        while pending:
            found.add(step := pending.pop())
            stage = spec.stage_of(step)
            for role in spec.inputs[role_of(step)]:
                stream = "embed" if stage == 0 else spec.tap_in(stage - 1, "resid_post")
                source = stream if role == STREAM else spec.tap_in(stage, role)
                if source not in self.taps and source not in found and spec.stage_of(source) in self.stages:
                    pending.append(source)
        return found


class Judge(Protocol):
    def judge(
        self, reference: Reference, span: Span, faults: Sequence[Fault] = (), only: str | None = None
    ) -> list[Comparison]: ...


class _Done(Exception):
    pass


def spans_of(engine: Backend, prompt: str, token_ids: Sequence[int]) -> Generator[Span]:
    spec, last = engine.model.spec, engine.taps()[-1]
    first, entering, taps = EMBED_STAGE, np.asarray(token_ids), {}
    with closing(streamed(engine, token_ids, engine.taps(), ahead=len(BLOCK_ROLES) // 2)) as shown:
        for tap, values in shown:
            taps[tap] = values
            if role_of(tap) in ("embed", "resid_post") or tap == last:
                stages = range(first, spec.stage_of(tap) + 1)
                ordered = {name: taps[name] for name in sorted(taps, key=order_of)}
                yield Span(prompt, stages, entering, ordered, engine.logits_sample())
                first, entering, taps = stages.stop, values, {}


def rerun(
    reference: Reference, span: Span, meet: Meet, faults: Sequence[Fault] = (), until: str | None = None
) -> Array:
    """Runs the span as far as `until`, or to its end. `meet` sees each tap and says what to go on with."""
    latest = span.entering

    def visit(tap: str, value: Array) -> Array:
        nonlocal latest
        for edit in edits.get(role_of(tap), ()):
            value = edit(value, seen)
        latest = seen[role_of(tap)] = meet(tap, value, seen)
        if tap == until:
            raise _Done
        return latest

    with suppress(_Done), np.errstate(all="ignore"):
        for stage in span.stages:
            model, edits = planted(reference.model, faults, stage)
            seen = {STREAM: latest}
            (reference if model is reference.model else type(reference)(model)).run_stage(stage, latest, visit, start=0)
    return latest


def free_logits(reference: Reference, token_ids: Sequence[int], faults: Sequence[Fault] = ()) -> Array:
    whole = Span("", reference.model.spec.stages, np.asarray(token_ids), {})
    return rerun(reference, whole, lambda _, value, __: value, faults)


def is_spoiled(tap: str, values: Array) -> bool:
    """Whether every later step would start from NaN or infinity."""
    return not np.isfinite(values.max()) or (role_of(tap) != "scores" and bool(np.isinf(values.min())))


def last_judgeable(span: Span) -> str:
    return next((tap for tap, values in span.taps.items() if is_spoiled(tap, values)), list(span.taps)[-1])
