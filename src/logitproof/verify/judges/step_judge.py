"""Judges each step of an engine on the engine's own inputs.

Rounding error in a sum of products follows the size of its terms, not of its result, which may cancel.
So a row's error is measured against the length that the row would have if no terms cancelled.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from logitproof.engines.base import Backend
from logitproof.engines.reference import Reference
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.graph import numpy_ops
from logitproof.graph.compression import Select
from logitproof.graph.numpy_compression import choose_groups
from logitproof.graph.numpy_ops import NumpyCall
from logitproof.graph.operators import Pool, Product, Route, Scores, Unembed, WeightedSum
from logitproof.graph.products import matrix_uses
from logitproof.graph.rope import Rope
from logitproof.graph.runner import Call
from logitproof.graph.weights import Weight, Weights
from logitproof.results.comparison import Comparison, compare_tap
from logitproof.verify.judges.faults import Fault
from logitproof.verify.judges.gain import can_have_gain, sure_gain
from logitproof.verify.judges.int8_rounding import rounding_shift, row_lengths, unexplained_error
from logitproof.verify.judges.noise import choice_margins
from logitproof.verify.judges.projections import screen_product
from logitproof.verify.judges.spans import Span, rerun
from logitproof.verify.tolerances import Emulation, StepProfile, step_profile

_ROUTER_TIE = threshold("steps.router_tie")

_column_energies: WeakKeyDictionary[Weight, Array] = WeakKeyDictionary()


class StepJudge:
    def __init__(self, engine: Backend) -> None:
        self._engine = engine

    def judge(self, reference: Reference, span: Span, faults: Sequence[Fault], taps: Sequence[str]) -> list[Comparison]:
        graph, found = reference.model.graph, dict[str, Comparison]()
        if reference.model.weights.is_large and not faults:
            products = (tap for tap in taps if isinstance(graph[tap].op, Product))
            found = {tap: passed for tap in products if (passed := self._passed_by_projections(reference, span, tap))}
        pending: dict[str, Future[Comparison]] = {}
        others = [tap for tap in taps if tap not in found]

        def observe(call: NumpyCall, expected: Array) -> Array:
            if (tap := call.step.tap) in others:
                # Comparing costs as much as computing, and the reference need not wait for it.
                actual = span.shown(tap, expected)
                pending[tap] = pool.submit(self._compare, reference, call, span.prompt, expected, actual)
            return span.carried(tap, expected)

        if others:
            with ThreadPoolExecutor(max_workers=1) as pool:
                rerun(reference, span, observe, faults, others)
        found |= {tap: each.result() for tap, each in pending.items()}
        # A comparison counts the rows that it was given.
        ordered = (found[tap] for tap in taps if tap in found)
        return [x if x.position is None else replace(x, position=int(span.rows(x.tap)[x.position])) for x in ordered]

    def _passed_by_projections(self, reference: Reference, span: Span, tap: str) -> Comparison | None:
        """Returns None unless every token passes, by its projections or else in full, with no doubt left."""
        step, shown, actual = reference.model.graph[tap], span.entering | span.taps, span.taps[tap]
        rows = span.sample.positions if span.sample and tap == "logits" else slice(None)

        def input_of(name: str) -> Array:
            if name not in shown:
                return rerun(reference, span, lambda call, x: span.carried(call.step.tap, x), taps=[name])[rows]
            return shown[name][rows].astype(np.float32, copy=False)

        weights, positions = reference.model.weights.without_cache(), span.token_positions[rows]
        call = Call(step, tuple(map(input_of, step.inputs)), weights, positions)
        if not (screening := screen_product(call, span.prompt, actual, self._engine.precision(tap))):
            return None
        cleared, unclear, in_full = screening.comparison, screening.unclear, list[Comparison]()
        if not unclear.size:
            return cleared

        def observe(call: NumpyCall, expected: Array) -> Array:
            in_full.append(self._compare(reference, call, span.prompt, expected, actual[unclear]))
            return expected

        inputs = {name: x[unclear] for name, x in zip(step.inputs, call.inputs, strict=True)}
        reference.run([step], weights, inputs, positions[unclear], observe)
        if not (rest := in_full[0]).within_limit or rest.doubtful:
            return None
        assert cleared.by_position is not None
        cleared.by_position[unclear] = rest.by_position
        emulated = max(filter(None, [cleared.emulated_error, rest.emulated_error]), default=cleared.emulated_error)
        return replace(cleared, error=max(cleared.error, rest.error), emulated_error=emulated)

    @np.errstate(all="ignore")
    def _compare(
        self, reference: Reference, call: NumpyCall, prompt: str, expected: Array, actual: Array
    ) -> Comparison:
        tap, op = call.step.tap, call.step.op
        profile = step_profile(name := self._engine.precision(tap))
        growth: Array | float = 1.0
        if isinstance(op, Rope) and profile.rope_doubles_at:
            growth = 1 + call.positions / profile.rope_doubles_at
        if isinstance(op, Route):
            tied = choice_margins(op, call) <= _ROUTER_TIE
            as_chosen = numpy_ops.shares(op, call.inputs[0], numpy_ops.largest(actual, op.used))
            expected = np.where(tied[:, None], as_chosen, expected)
        if isinstance(op, Select):
            expected = choose_groups(op, call.positions, *call.inputs, favoured=actual, tie=_ROUTER_TIE)[0]
        scale = np.sqrt(_uncancelled_energy(reference, call, profile))
        compare = partial(compare_tap, profile=name, limit=profile.limit, least_scale=scale, growth=growth)
        comparison = compare("step", tap, prompt, expected, actual, brief=call.weights.is_large)
        if call.weights.is_large and not comparison.within_limit:
            comparison = compare("step", tap, prompt, expected, actual)
        if profile.emulation:
            error = _beyond_rounding(reference, call, expected, actual, profile.block, profile.emulation)
            comparison = replace(comparison, emulated_error=error, emulated_limit=profile.emulation.limit)
            if error <= profile.emulation.limit:
                # Known rounding accounts for all of it, however unlikely its size.
                return replace(comparison, within_limit=True, position=None)
        if name != "float32" and can_have_gain(op):
            return replace(comparison, gain=sure_gain(tap, expected, actual))
        return comparison


def _beyond_rounding(
    reference: Reference, call: NumpyCall, expected: Array, actual: Array, block: int, emulation: Emulation
) -> float:
    op, weights, tokens = call.step.op, call.weights, len(actual)
    shifts = np.zeros(actual.shape, actual.dtype).reshape(tokens, -1, weights.lazy[call.step.weights[0]].shape[0])
    slacks, energy = np.zeros(tokens), np.zeros(tokens)
    for each in matrix_uses(call):
        columns = _column_energy(reference, weights, each.weight)
        multiply = partial(reference.product, weights, each.weight)
        shift, slack = rounding_shift(each.x, weights.lazy[each.weight], multiply, columns, block, emulation.scale_type)
        if isinstance(op, Unembed) and op.cap:
            uncapped = multiply(each.x)
            shift = numpy_ops.soft_cap(uncapped + shift, op.cap) - numpy_ops.soft_cap(uncapped, op.cap)
        shifts[each.tokens, each.slot] += shift * each.share[:, None]
        slacks[each.tokens] += slack * each.share
        energy[each.tokens] += np.square(each.x, dtype=np.float64) @ columns * each.share**2
    scale = np.maximum(row_lengths(expected), np.sqrt(energy))
    return unexplained_error(actual - expected, shifts.reshape(actual.shape), slacks, scale)


def _uncancelled_energy(reference: Reference, call: NumpyCall, profile: StepProfile) -> Array | float:
    """Returns, for each row, the sum of the squares of all the terms that were added to make it."""

    def heads(x: Array, size: int) -> Array:
        return _rounded_energy(x, profile).reshape(len(x), -1, size)

    match op := call.step.op:
        case Product():
            energy = np.zeros(len(call.positions))
            for each in matrix_uses(call):
                columns = _column_energy(reference, call.weights, each.weight)
                energy[each.tokens] += _rounded_energy(each.x, profile) @ columns * each.share**2
            return energy
        case Scores():
            queries, keys = (heads(x, op.head_size) for x in call.inputs[:2])
            visible = np.cumsum(keys, axis=0) if op.causal else np.broadcast_to(keys.sum(axis=0), keys.shape)
            if window := op.window:
                visible = np.concatenate([visible[:window], visible[window:] - np.cumsum(keys, axis=0)[:-window]])
            return np.asarray(np.abs(np.einsum("thd,thd->ht", queries, visible[:, list(op.head_map)])) * op.scale**2)
        case WeightedSum():
            values = heads(call.inputs[1], op.head_size).sum(axis=2).T[list(op.head_map)]
            return np.asarray(np.einsum("hts,hs->t", _rounded_energy(call.inputs[0], profile), values))
        case Pool(kind="mean"):
            return float(np.square(call.inputs[0], dtype=np.float64).sum()) / len(call.inputs[0]) ** 2
    return 0.0


def _column_energy(reference: Reference, weights: Weights, name: str) -> Array:
    if (weight := weights.lazy[name]) not in _column_energies:
        _column_energies[weight] = reference.column_energy(weights, name)
    return _column_energies[weight]


def _rounded_energy(x: Array, profile: StepProfile) -> Array:
    """Returns the square of the magnitude that sets each element's rounding step: its own, or its block's largest."""
    energy: Array = np.square(x, dtype=np.float64)
    if profile.block > 1:
        energy = energy.reshape(len(x), -1, profile.block).max(axis=2).repeat(profile.block, axis=1)
    return np.maximum(energy, profile.smallest_normal**2, out=energy)
