"""Judges each step of an engine on the engine's own inputs.

Rounding error in a sum of products follows the size of its terms, not of its result, which may cancel.
So a row's error is measured against the length that the row would have if no terms cancelled.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from logitproof.engines.base import Backend, Reference
from logitproof.formats.stored import Array
from logitproof.graph import numpy_ops as op
from logitproof.graph.products import products_of
from logitproof.graph.taps import role_of
from logitproof.graph.weights import Weight
from logitproof.model.model import Model
from logitproof.results.comparison import Comparison, compare_tap
from logitproof.verify.diagnosis.faults import Fault, planted
from logitproof.verify.engine.int8_rounding import rounding_shift, row_lengths, unexplained_error
from logitproof.verify.engine.spans import Seen, Span, last_judgeable, rerun
from logitproof.verify.tolerances import Emulation, StepProfile, step_profile

# Router logits this close can give equal float32 probabilities, and then either expert is right.
_ROUTER_TIE = 1e-6


class StepJudge:
    def __init__(self, engine: Backend) -> None:
        self._engine = engine
        self._column_energies: dict[Weight, Array] = {}

    def judge(
        self, reference: Reference, span: Span, faults: Sequence[Fault] = (), only: str | None = None
    ) -> list[Comparison]:
        """Of every tap, or `only` one, up to the first that is not finite."""
        model, _ = planted(reference.model, faults, span.stages[0])
        pending: list[Future[Comparison]] = []

        def meet(tap: str, expected: Array, seen: Seen) -> Array:
            if tap in span.taps and only in (None, tap):
                # Comparing costs as much as computing, and the reference need not wait for it.
                pending.append(pool.submit(self.compare, model, tap, span.prompt, expected, span.taps[tap], dict(seen)))
            return span.carried(tap, expected)

        with ThreadPoolExecutor(max_workers=1) as pool:
            rerun(reference, span, meet, faults, only or last_judgeable(span))
        return [each.result() for each in pending]

    def compare(self, model: Model, tap: str, prompt: str, expected: Array, actual: Array, seen: Seen) -> Comparison:
        name, role = self._engine.precision(tap), role_of(tap)
        profile = step_profile(name)
        growth: Array | float = 1.0
        if role in ("q_rope", "k_rope") and profile.rope_doubles_at:
            growth = 1 + np.arange(len(actual)) / profile.rope_doubles_at
        if role == "routing":
            expected = _with_ties_as(actual, expected, seen["router"])
        scale = np.sqrt(self._uncancelled_energy(model, tap, seen, profile))
        comparison = compare_tap(
            "step", tap, prompt, expected, actual, profile=name, limit=profile.limit, least_scale=scale, growth=growth
        )
        if profile.emulation is None:
            return comparison
        error = self._beyond_rounding(model, tap, expected, actual, seen, profile.block, profile.emulation)
        if error <= profile.emulation.limit:
            # Known rounding accounts for all of it, however unlikely its size.
            comparison = replace(comparison, within_limit=True, position=None)
        return replace(comparison, emulated_error=error, emulated_limit=profile.emulation.limit)

    def _beyond_rounding(
        self, model: Model, tap: str, expected: Array, actual: Array, seen: Seen, block: int, emulation: Emulation
    ) -> float:
        spec, tokens = model.spec, len(actual)
        slots = spec.experts_used if spec.experts and role_of(tap) in ("gate", "up") else 1
        shifts = np.zeros_like(actual).reshape(tokens, slots, -1)
        slacks, energy = np.zeros(tokens), np.zeros(tokens)
        for each in products_of(spec, tap, seen):
            columns = self._column_energy(model, each.weight)
            shift, slack = rounding_shift(each.x, model.weights, each.weight, columns, block, emulation.scale_type)
            if tap == "logits" and spec.logit_cap:
                uncapped = np.hstack([op.product(each.x, slab) for slab in model.weights.slabs(tap)])
                shift = op.soft_cap(uncapped + shift, spec.logit_cap) - op.soft_cap(uncapped, spec.logit_cap)
            shifts[each.tokens, each.slot] += shift * each.share[:, None]
            slacks[each.tokens] += slack * each.share
            energy[each.tokens] += np.square(each.x, dtype=np.float64) @ columns * each.share**2
        scale = np.maximum(row_lengths(expected), np.sqrt(energy))
        return unexplained_error(actual - expected, shifts.reshape(actual.shape), slacks, scale)

    def _uncancelled_energy(self, model: Model, tap: str, seen: Seen, profile: StepProfile) -> Array | float:
        """For each row, the sum of the squares of all the terms that were added to make it."""
        role, spec = role_of(tap), model.spec

        def heads(role: str) -> Array:
            return _rounded_energy(seen[role], profile).reshape(len(seen[role]), -1, spec.head_size)

        if role in spec.products:
            energy = np.zeros(len(seen[spec.products[role]]))
            for each in products_of(spec, tap, seen):
                columns = self._column_energy(model, each.weight)
                energy[each.tokens] += _rounded_energy(each.x, profile) @ columns * each.share**2
            return energy
        if role == "scores":
            keys = heads("k_rope")
            visible = np.cumsum(keys, axis=0) if spec.causal else np.broadcast_to(keys.sum(axis=0), keys.shape)
            if window := spec.window_at(spec.stage_of(tap)):
                visible = np.concatenate([visible[:window], visible[window:] - np.cumsum(keys, axis=0)[:-window]])
            terms = np.einsum("thd,thd->ht", heads("q_rope"), visible[:, list(spec.head_map)])
            return np.asarray(np.abs(terms) * spec.attention_scale**2)
        if role == "context":
            values = heads("v").sum(axis=2).T[list(spec.head_map)]
            return np.asarray(np.einsum("hts,hs->t", _rounded_energy(seen["probs"], profile), values))
        return 0.0

    def _column_energy(self, model: Model, name: str) -> Array:
        weight = model.weights.lazy[name]
        if weight not in self._column_energies:
            parts = [np.einsum("ij,ij->j", slab, slab, dtype=np.float64) for slab in model.weights.slabs(name)]
            self._column_energies[weight] = np.sum(parts, axis=0)
        return self._column_energies[weight]


def _rounded_energy(x: Array, profile: StepProfile) -> Array:
    """The square of the magnitude that sets each element's rounding step: its own, or its block's largest."""
    energy: Array = np.square(x, dtype=np.float64)
    if profile.block > 1:
        energy = energy.reshape(len(x), -1, profile.block).max(axis=2).repeat(profile.block, axis=1)
    return np.maximum(energy, profile.smallest_normal**2, out=energy)


def _with_ties_as(actual: Array, expected: Array, router: Array) -> Array:
    """Moves a share to the expert that the engine chose, where the router could not tell the two apart."""
    dropped, taken = (expected != 0) & (actual == 0), (expected == 0) & (actual != 0)
    expected = expected.copy()
    for token in np.flatnonzero(dropped.any(axis=1) & (dropped.sum(axis=1) == taken.sum(axis=1))):
        if np.ptp(router[token, dropped[token] | taken[token]]) <= _ROUTER_TIE:
            expected[token, taken[token]], expected[token, dropped[token]] = expected[token, dropped[token]], 0
    return expected
