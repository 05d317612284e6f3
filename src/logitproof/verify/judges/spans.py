"""A span is what an engine showed from one point where its residual stream is known to the next.

The reference can run a span alone, on the engine's own inputs, as it is or with faults.
"""

from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import chain

import numpy as np

from logitproof.engines.base import Backend, Sample
from logitproof.engines.feeds import LONG_PROMPT, SLAB_OF_LOGITS, judged_rows, logit_rows
from logitproof.engines.lockstep import streamed
from logitproof.engines.reference import Reference
from logitproof.formats.stored import Array, slices
from logitproof.formats.thresholds import threshold
from logitproof.graph.graph import Graph
from logitproof.graph.numpy_ops import NumpyCall
from logitproof.graph.step import Step
from logitproof.graph.taps import EMBED_STAGE, TOKENS, role_of
from logitproof.results.logits import at_top_tokens, log_probabilities, row_constants
from logitproof.verify.judges.faults import Fault, planted

Observe = Callable[[NumpyCall, Array], Array]
"""Sees a step's value, and returns what the reference goes on with."""

_LEAST_LOG_PROBABILITY = threshold("steps.least_log_probability")


@dataclass(frozen=True)
class Span:
    prompt: str
    stages: range
    token_ids: Array
    entering: dict[str, Array]
    """The engine's values that these stages read from earlier ones: usually just the residual stream."""
    taps: dict[str, Array]
    """The engine's values within these stages, in the order of computation."""
    sample: Sample | None = None
    given_positions: Array | None = None
    chunks: tuple[int, ...] = ()
    """The tokens in each of the engine's calls, where that is known."""
    is_slab: bool = False
    """It has one of several slabs of a run's logits."""
    may_shift_logits: bool = False
    """The engine may have added a constant to each row of its logits."""

    @property
    def token_positions(self) -> Array:
        return np.arange(len(self.token_ids)) if self.given_positions is None else self.given_positions

    @cached_property
    def first_spoiled(self) -> str | None:
        """The first tap that is not finite, if there is one."""
        return next((tap for tap, values in self.taps.items() if is_spoiled(tap, values)), None)

    def rows(self, tap: str) -> Array:
        """Returns the indices of the tokens that the tap has a row for."""
        if tap == "pooled":
            return np.array([len(self.token_ids) - 1])
        return self.sample.positions if self.sample and tap == "logits" else np.arange(len(self.token_ids))

    def top_ids(self, tap: str) -> Array | None:
        """Returns the token of each of the tap's values, if it holds only the engine's likeliest."""
        return self.sample.token_ids if self.sample and tap == "logits" else None

    def as_shown(self, tap: str, value: Array) -> Array:
        """Returns a tap of the reference in the form in which the engine shows its own."""
        if (top_ids := self.top_ids(tap)) is None:
            return value
        if self.may_shift_logits:
            return at_top_tokens(value, top_ids)
        value = np.take_along_axis(log_probabilities(value), top_ids, axis=1)
        return np.where((value < _LEAST_LOG_PROBABILITY) & (self.taps[tap] < _LEAST_LOG_PROBABILITY), 0, value)

    def shown(self, tap: str, expected: Array) -> Array:
        """Returns the engine's tap, with -inf for whatever it writes for that, and logits level with `expected`."""
        value = self.taps[tap]
        if role_of(tap) == "scores" and np.isfinite(value[0, 0, -1]):
            return np.where((value < threshold("steps.masked_below")) & (expected == -np.inf), -np.inf, value)
        if tap == "logits" and self.may_shift_logits:
            return np.asarray(value - row_constants(expected, value))
        if self.top_ids(tap) is not None:
            return np.where((value < _LEAST_LOG_PROBABILITY) & (expected == 0), 0, value)
        return value

    def carried(self, tap: str, value: Array) -> Array:
        """Returns what the reference goes on with: the engine's value if it showed one, and otherwise its own."""
        return value if tap == "logits" else self.taps.get(tap, value)

    def opening(self, tokens: int) -> "Span":
        """Returns the span of the first tokens alone, which later ones cannot affect."""
        taps = {
            tap: values[:, :tokens, :tokens] if values.ndim == 3 else values[self.rows(tap) < tokens]
            for tap, values in self.taps.items()
        }
        sample = self.sample
        if sample:
            kept = sample.positions < tokens
            sample = Sample(sample.positions[kept], None if sample.token_ids is None else sample.token_ids[kept])
        entering = {tap: values[:tokens] for tap, values in self.entering.items()}
        ids, positions = self.token_ids[:tokens], self.token_positions[:tokens]
        return replace(self, token_ids=ids, entering=entering, taps=taps, sample=sample, given_positions=positions)

    def with_logits_at(self, positions: Array) -> "Span":
        """Returns the span with only those of its logits that are at these positions."""
        if (kept := np.isin(self.rows("logits"), positions)).all():
            return self
        assert self.top_ids("logits") is None
        sample = Sample(self.rows("logits")[kept])
        return replace(self, taps=self.taps | {"logits": self.taps["logits"][kept]}, sample=sample)

    def untapped_steps(self, graph: Graph, tap: str) -> list[Step]:
        """Returns the steps in which the tap's error arose: those that the engine did not show, and then its own."""
        return graph.behind(tap, self.taps.keys() | self.entering.keys())


def joined_slabs(slabs: Sequence[Span]) -> Span:
    """Returns the first of the spans, with the logits of them all."""
    logits, rows = zip(*((each.taps["logits"], each.rows("logits")) for each in slabs), strict=True)
    return replace(
        slabs[0], taps=slabs[0].taps | {"logits": np.concatenate(logits)}, sample=Sample(np.concatenate(rows))
    )


def whole_pass(graph: Graph, token_ids: Sequence[int], positions: Array | None = None) -> Span:
    rows = logit_rows(len(token_ids), graph.vocab_size)
    return Span("", graph.stages, np.asarray(token_ids), {}, {}, None if rows is None else Sample(rows), positions)


def spans_of(engine: Backend, prompt: str, token_ids: Sequence[int]) -> Generator[Span]:
    graph, offered = engine.model.graph, engine.taps()
    if len(token_ids) > LONG_PROMPT and engine.computes_here:
        offered = tuple(tap for tap in offered if not graph[tap].op.per_head)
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
            taps, sample = {tap: known[tap] for tap in own}, engine.logits_sample()
            if "logits" in taps and not sample and (rows := judged_rows(len(token_ids), graph.vocab_size)) is not None:
                sample, taps["logits"] = Sample(rows), known["logits"][rows]
            span = Span(prompt, stages, np.asarray(token_ids), entering, taps, sample, engine.positions, engine.chunks)
            span = replace(span, may_shift_logits=engine.may_shift_logits)
            yield from _in_slabs(engine, span) if "logits" in taps and not sample else [span]
            first = stages.stop
            del span, taps, entering
            known = {tap: x for tap, x in known.items() if tap in graph.live_after[cut] or graph.stage_of(tap) >= first}
        # The engine's errors are raised once it has ended.
        known.update(shown)


def _in_slabs(engine: Backend, span: Span) -> Generator[Span]:
    """Yields the last span with its first slab of logits, and then the output head alone for each further slab."""
    graph, logits = engine.model.graph, span.taps["logits"]
    # Any block behind the logits would run again for each slab.
    has_blocks = any(graph.stage_of(step.tap) < graph.layers for step in span.untapped_steps(graph, "logits"))
    if len(logits) == len(span.token_ids) and (has_blocks or logits.size <= 2 * SLAB_OF_LOGITS):
        yield span
        return
    first, size = 0, max(1, SLAB_OF_LOGITS // graph.vocab_size)
    earlier = {tap: values for tap, values in span.taps.items() if tap != "logits"}
    for part in chain([logits], engine.further_logits()):
        for rows in slices(len(part), size):
            sample = Sample(np.arange(first + rows.start, first + rows.stop))
            yield replace(span, taps=span.taps | {"logits": part[rows]}, sample=sample, is_slab=True)
            head = span.stages if has_blocks else range(graph.layers, graph.layers + 1)
            span = replace(span, stages=head, entering=span.entering | earlier, taps={})
        first += len(part)


def rerun(
    reference: Reference,
    span: Span,
    observe: Observe,
    faults: Sequence[Fault] = (),
    taps: Collection[str] = (),
    prepare: Callable[[str, Array], Array] = lambda _, value: value,
) -> Array:
    """Runs the steps that `taps` take, or else the whole span, and returns the last value.

    Each of the engine's own values that those steps read goes through `prepare`.
    """
    graph, latest, values = reference.model.graph, span.token_ids, dict[str, Array]()
    shown = span.entering | span.taps
    needed = {step.tap for tap in taps for step in span.untapped_steps(graph, tap)}
    with_faults = cache(partial(planted, reference.model, faults))
    # A fault may give a step other inputs, which may come from an earlier block.
    for at in reversed(span.stages) if faults else ():
        if any(step.tap in needed for step in graph.by_stage[at]):
            inputs = {tap for step in with_faults(at)[0] if step.tap in needed for tap in step.inputs}
            others = inputs.difference(shown, needed, [TOKENS])
            needed |= {step.tap for tap in others for step in span.untapped_steps(graph, tap)}
    whole_scores = any(graph[tap].op.per_head for tap in span.taps)

    def rework(call: NumpyCall, value: Array) -> Array:
        for each in reworks.get(call.step.tap, ()):
            value = each(call, value)
        return value

    def visit(call: NumpyCall, value: Array) -> Array:
        nonlocal latest
        return (latest := observe(call, value))

    for stage in sorted(set(map(graph.stage_of, needed))) or span.stages:
        steps, weights, reworks = with_faults(stage)
        steps = [step for step in steps if step.tap in needed or not taps]
        given = dict.fromkeys(tap for step in steps for tap in step.inputs if tap in shown and tap not in values)
        for tap in (tap for tap in given if tap not in {step.tap for step in steps}):
            values[tap] = (
                shown[tap]
                if graph[tap].op.gives_numbers
                else prepare(tap, shown[tap].astype(reference.dtype, copy=False))
            )
        values = reference.run(
            steps,
            weights,
            values | {TOKENS: span.token_ids},
            span.token_positions,
            visit,
            rework=rework,
            rows=span.sample.positions if span.sample else None,
            whole_scores=whole_scores,
        )
    return latest


def free_outputs(reference: Reference, whole: Span, faults: Sequence[Fault] = ()) -> dict[str, Array]:
    """Returns the logits and the pooled vector of a pass that takes nothing from the engine."""
    outputs: dict[str, Array] = {}

    def keep(call: NumpyCall, value: Array) -> Array:
        outputs.update({call.step.tap: value} if call.step.tap in reference.model.graph.outputs else {})
        return value

    rerun(reference, whole, keep, faults)
    return outputs


def is_spoiled(tap: str, values: Array) -> bool:
    """Says whether every later step would start from NaN or infinity."""
    return not np.isfinite(values.max()) or (role_of(tap) != "scores" and bool(np.isinf(values.min())))


def judgeable_taps(span: Span) -> list[str]:
    """Returns the span's taps up to the first that is not finite."""
    taps = list(span.taps)
    return taps[: taps.index(span.first_spoiled) + 1] if span.first_spoiled else taps
