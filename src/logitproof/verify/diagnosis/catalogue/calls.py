"""Faults that begin where a prompt is split between calls: in the cache, in the mask, and in the positions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from logitproof.formats.stored import Array
from logitproof.graph import numpy_ops
from logitproof.graph.numpy_ops import NumpyCall
from logitproof.graph.operators import Attend, Cache, CausalConvolution, Scores
from logitproof.graph.rope import Rope
from logitproof.graph.runner import Call
from logitproof.graph.scans import Scan
from logitproof.graph.step import Op, Step
from logitproof.graph.weights import Weights
from logitproof.verify.diagnosis.catalogue.positions import at_other_positions
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.judges.faults import Change, Fault, recomputed


@dataclass(frozen=True)
class Calls:
    starts: tuple[int, ...]
    """The position of each call's first token."""

    def start_of(self, positions: Array) -> Array:
        return np.asarray(np.take(self.starts, np.searchsorted(self.starts, positions, side="right").clip(1) - 1))

    def end_of(self, positions: Array) -> Array:
        return np.array([*self.starts, 2**31])[np.searchsorted(self.starts, positions, side="right")]

    def restarted(self, positions: Array) -> Array:
        return np.asarray(positions - self.start_of(positions) + self.starts[0])


@dataclass(frozen=True)
class _Places:
    """Positions that broadcast to `[queries, keys]`, each counted from the sequence's first token."""

    query: Array
    key: Array
    start: Array
    end: Array
    """These two are of the query's call."""


Mask = Callable[[_Places], Array]
"""Says which keys a query sees."""
Carry = Callable[[list[Array]], Array | None]
"""Takes the states that the calls so far have left, and gives the one that the next call starts from."""

_LOST_STATES: dict[str, Carry] = {
    "starts each call without {}": lambda states: None,
    "never updates {} after the first call": lambda states: states[0],
}
_TURNED_STATES: dict[str, Carry] = {
    "carries {} over with its last two axes exchanged": lambda states: states[-1].mT.reshape(states[-1].shape),
    "carries {} over in reverse order": lambda states: states[-1][::-1],
}
_STATES: dict[str, tuple[type[Op], ...]] = {
    "the recurrent state": (Scan,),
    "the convolution's last inputs": (CausalConvolution,),
    "the recurrent state and the convolution's last inputs": (Scan, CausalConvolution),
}


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    for calls in _likely_calls(symptom):
        for fault in _at_the_edges(symptom, calls):
            yield replace(fault, claim=f"{fault.claim} The engine's second call starts at position {calls.starts[1]}.")


def _at_the_edges(symptom: Symptom, calls: Calls) -> Iterator[Fault]:
    if symptom.steps_of(Scores):
        yield from _wrong_masks(calls)
        yield Fault("cache_state", "The engine's cached keys and values read as zeros.", partial(_zeroed_cache, calls))
    if symptom.steps_of(Rope):
        claim = "The engine's positions start again with each call."
        yield Fault("position_offset", claim, at_other_positions(calls.restarted))
    for name, kinds in _STATES.items():
        if all(symptom.steps_of(kind) for kind in kinds):
            carries = _LOST_STATES | _TURNED_STATES if len(kinds) == 1 else _LOST_STATES
            for claim, carry in carries.items():
                yield Fault("cache_state", f"The engine {claim.format(name)}.", partial(_carried, calls, carry, kinds))


def _wrong_masks(calls: Calls) -> Iterator[Fault]:
    def fault(cause: str, claim: str, mask: Mask, reads_ahead: bool = False) -> Fault:
        return Fault(cause, claim, recomputed(Scores, partial(_masked, calls, mask)), reads_ahead=reads_ahead)

    claim = "The engine's mask is not offset by the cached tokens, so a call's n-th query sees only the first n keys."
    yield fault("causal_mask", claim, lambda at: at.key <= at.query - at.start)
    claim = "The engine masks nothing after the first call."
    yield fault("causal_mask", claim, lambda at: at.key < np.where(at.start, at.end, at.query + 1), reads_ahead=True)
    claim = "The engine's queries do not see the keys of earlier calls."
    yield fault("cache_state", claim, lambda at: (at.start <= at.key) & (at.key <= at.query))
    claim = "The engine loses the last key of the call before."
    yield fault("cache_state", claim, lambda at: (at.key != at.start - 1) & (at.key <= at.query))
    claim = "The engine loses the first cached key."
    yield fault("cache_state", claim, lambda at: ((at.key > 0) | (at.start == 0)) & (at.key <= at.query))


def from_the_second_call(symptom: Symptom, faults: list[Fault]) -> Iterator[Fault]:
    """Yields each fault for the calls that read a cache alone, because an engine often has other code for those."""
    for calls in _likely_calls(symptom)[:1]:
        # Another number of experts would give the later tokens' values another width.
        for fault in (each for each in faults if not each.reads_ahead and each.cause != "router"):
            claim = f"{fault.claim} It does so only from position {calls.starts[1]} on, where its second call starts."
            change = partial(_later_only, fault, calls.starts[1])
            yield replace(fault, claim=claim, change=change, shifts_positions=False)


def _likely_calls(symptom: Symptom) -> list[Calls]:
    """Returns the calls that the engine declared, or else those that the first wrong token suggests."""
    positions, first, splits = symptom.positions, symptom.position, []
    if len(symptom.chunks) > 1 and first >= symptom.chunks[0]:
        splits = [np.cumsum([0, *symptom.chunks[:-1]])]
    elif first > 1 and not symptom.chunks:
        ways = [[0, first], range(0, len(positions), first), [0, *range(first, len(positions))]]
        splits = [np.array(each) for each in ways]
    return list(dict.fromkeys(Calls(tuple(positions[each].tolist())) for each in splits))


def _places(calls: Calls, call: NumpyCall, keys: int) -> _Places:
    sides = (call.positions, calls.start_of(call.positions), calls.end_of(call.positions))
    query, start, end = (each[:, None] - calls.starts[0] for each in sides)
    return _Places(query, np.arange(keys), start, end)


def _masked(calls: Calls, mask: Mask, op: Scores, call: NumpyCall) -> Array:
    scores = numpy_ops.scores(replace(op, causal=False, window=None), call, *call.inputs)
    at = _places(calls, call, scores.shape[2])
    seen = mask(at)
    if op.window:
        # The window ends where the mask does, or at the query if that comes first.
        last = np.minimum(np.where(seen, at.key, -1).max(axis=1, keepdims=True), at.query)
        seen = seen & (at.key > last - op.window)
    return np.where(seen, scores, -np.inf)


def _zeroed_cache(calls: Calls, step: Step, *_: object) -> Change | None:
    def rework(call: NumpyCall, value: Array) -> Array:
        weights = value if isinstance(step.op, Scores) else call.inputs[0]
        at = _places(calls, call, weights.shape[2])
        zeroed = np.where((at.key < at.start) & np.isfinite(weights), 0, weights)
        return zeroed if weights is value else numpy_ops.TABLE[type(step.op)](step.op, call, zeroed, call.inputs[1])

    return Change(rework=rework) if isinstance(step.op, Attend) and not step.op.is_compound else None


def _carried(calls: Calls, carry: Carry, kinds: tuple[type[Op], ...], step: Step, *_: object) -> Change | None:
    def rework(call: NumpyCall, value: Array) -> Array:
        parts, states = [], list[Array]()
        edges = np.unique([0, *np.searchsorted(call.positions, calls.starts), len(value)])
        for rows in (slice(*pair) for pair in pairwise(edges)):
            state = carry(states) if states else None
            inputs = tuple(each[rows] for each in call.inputs)
            own = Call(call.step, inputs, call.weights, call.positions[rows], None if state is None else state.copy())
            part, state = numpy_ops.TABLE[type(call.step.op)](call.step.op, own, *inputs)
            parts.append(part)
            states.append(state)
        return np.concatenate(parts)

    return Change(rework=rework) if isinstance(step.op, kinds) else None


def _later_only(fault: Fault, edge: int, step: Step, weights: Weights, value: float) -> Change | None:
    change = fault.change(step, weights, value)
    if change is None or (change.step or step).inputs != step.inputs or isinstance(step.op, Cache):
        return None

    def rework(call: NumpyCall, sound: Array) -> Array:
        own = replace(call, step=change.step or call.step, weights=call.weights.changed(change.weights))
        wrong = numpy_ops.TABLE[type(own.step.op)](own.step.op, own, *own.inputs)
        wrong = wrong[0] if own.step.op.stateful else wrong
        wrong = change.rework(own, wrong) if change.rework else wrong
        fits = wrong.shape == sound.shape and sound.shape[-2] == len(call.positions)
        return np.where((call.positions >= edge)[:, None], wrong, sound) if fits else sound

    return Change(rework=rework)
