"""A span is what an engine showed from one point where its residual stream is known to the next.

The reference can run a span alone, on the engine's own inputs, as it is or with faults.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import numpy as np

from logitproof.engines.base import Backend, Reference, Sample
from logitproof.engines.lockstep import streamed
from logitproof.formats.stored import Array
from logitproof.graph.graph import Graph
from logitproof.graph.numpy_ops import NumpyCall
from logitproof.graph.step import Step
from logitproof.graph.taps import EMBED_STAGE, TOKENS, role_of
from logitproof.results.logits import log_probabilities
from logitproof.verify.diagnosis.faults import Fault, planted

Observe = Callable[[NumpyCall, Array], Array]
"""Sees a step's value, and returns what the reference goes on with."""

# A server's float32 probabilities underflow not far below this.
_LEAST_LOG_PROBABILITY = -80.0
_MASKED_BELOW = -1e4


@dataclass(frozen=True)
class Span:
    prompt: str
    stages: range
    token_ids: Array
    entering: dict[str, Array]
    """The engine's values that these stages read from earlier ones: usually just the residual stream."""
    taps: dict[str, Array]
    """In the order of computation."""
    sample: Sample | None = None

    def positions(self, tap: str) -> Array:
        if tap == "pooled":
            return np.array([len(self.token_ids) - 1])
        return self.sample.positions if self.sample and tap == "logits" else np.arange(len(self.token_ids))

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
            tap: values[:, :tokens, :tokens] if values.ndim == 3 else values[self.positions(tap) < tokens]
            for tap, values in self.taps.items()
        }
        sample = self.sample
        if sample:
            kept = sample.positions < tokens
            sample = Sample(sample.positions[kept], None if sample.token_ids is None else sample.token_ids[kept])
        entering = {tap: values[:tokens] for tap, values in self.entering.items()}
        return replace(self, token_ids=self.token_ids[:tokens], entering=entering, taps=taps, sample=sample)

    def untapped_steps(self, graph: Graph, tap: str) -> list[Step]:
        """The steps behind the tap that the engine did not show, and then its own. Its error arose among them."""
        return graph.behind(tap, self.taps.keys() | self.entering.keys())


def whole_pass(graph: Graph, token_ids: Sequence[int]) -> Span:
    return Span("", graph.stages, np.asarray(token_ids), {}, {})


class _Done(Exception):
    pass


def spans_of(engine: Backend, prompt: str, token_ids: Sequence[int]) -> Generator[Span]:
    graph, offered = engine.model.graph, engine.taps()
    ends = [steps[-1].tap for steps in graph.by_stage.values()]
    cuts = [tap for tap in ends if tap in offered and graph.live_after[tap] <= set(offered)]
    first, known, pending = EMBED_STAGE, dict[str, Array](), iter(offered)
    with closing(streamed(engine, token_ids, offered, ahead=len(graph.by_stage[0]) // 2)) as shown:
        for cut in dict.fromkeys([*cuts, offered[-1]]):
            # An engine may compute a value only when a later block needs it.
            for tap in (own := [*iter(pending.__next__, cut), cut]):
                while tap not in known:
                    known.update([next(shown)])
            stages = range(first, graph.stage_of(cut) + 1)
            entering = {tap: values for tap, values in known.items() if graph.stage_of(tap) < first}
            yield Span(
                prompt,
                stages,
                np.asarray(token_ids),
                entering,
                {tap: known[tap] for tap in own},
                engine.logits_sample(),
            )
            first = stages.stop
            known = {tap: x for tap, x in known.items() if tap in graph.live_after[cut] or graph.stage_of(tap) >= first}
        # The engine's errors are raised once it has ended.
        known.update(shown)


def rerun(
    reference: Reference, span: Span, observe: Observe, faults: Sequence[Fault] = (), until: str | None = None
) -> Array:
    """Runs the span as far as `until`, or to its end, and returns the last value."""
    latest, values = span.token_ids, {TOKENS: span.token_ids} | span.entering

    def visit(call: NumpyCall, value: Array) -> Array:
        nonlocal latest
        for rework in reworks.get(call.step.tap, ()):
            value = rework(call, value)
        latest = observe(call, value)
        if call.step.tap == until:
            raise _Done
        return latest

    with suppress(_Done):
        for stage in span.stages:
            steps, weights, reworks = planted(reference.model, faults, stage)
            values = reference.run(steps, weights, values, np.arange(len(span.token_ids)), visit)
    return latest


def free_logits(reference: Reference, token_ids: Sequence[int], faults: Sequence[Fault] = ()) -> Array:
    return rerun(reference, whole_pass(reference.model.graph, token_ids), lambda _, value: value, faults)


def is_spoiled(tap: str, values: Array) -> bool:
    """Whether every later step would start from NaN or infinity."""
    return not np.isfinite(values.max()) or (role_of(tap) != "scores" and bool(np.isinf(values.min())))


def judgeable_taps(span: Span) -> list[str]:
    """Up to the first that is not finite."""
    spoiled = (number for number, item in enumerate(span.taps.items(), 1) if is_spoiled(*item))
    return list(span.taps)[: next(spoiled, None)]
