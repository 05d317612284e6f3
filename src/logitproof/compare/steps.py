"""Judges each step of an engine on the engine's own inputs.

Rounding error in a sum of products follows the size of its terms, not of its result, which may cancel.
So a row's error is measured against the length that the row would have if no terms cancelled.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np

from logitproof.backends.base import Backend
from logitproof.backends.lockstep import lockstep
from logitproof.compare.comparison import Comparison, compare_tap
from logitproof.compare.int8_rounding import rounding_shift, row_lengths, unexplained_error
from logitproof.compare.tolerance import StepProfile, step_profile
from logitproof.formats.stored import Array
from logitproof.model.taps import PRODUCT_INPUTS, role_of
from logitproof.progress import Advance


class _Spoiled(Exception):
    """Every later step would start from NaN or infinity, so there is nothing left to judge."""


class StepJudge:
    def __init__(self, reference: Backend, engine: Backend) -> None:
        self._reference, self._engine = reference, engine
        self._model = reference.model
        self._column_energies: dict[str, Array] = {}
        self.comparisons: list[Comparison] = []

    def judge(self, prompt: str, token_ids: Sequence[int], advance: Advance = lambda _: None) -> Array | None:
        """Adds to `comparisons` and returns the engine's logits, or None if a value that is not finite came first."""
        latest: dict[str, Array] = {}
        pending: deque[Future[Comparison]] = deque()

        def collect(leaving: int) -> None:
            while len(pending) > leaving:
                self.comparisons.append(pending.popleft().result())

        def meet(tap: str, expected: Array, actual: Array) -> Array:
            # Comparing costs as much as computing, and the reference need not wait for it.
            pending.append(pool.submit(self.compare, tap, prompt, expected, actual, dict(latest)))
            collect(leaving=4)
            if not np.isfinite(actual.max()) or (role_of(tap) != "scores" and np.isinf(actual.min())):
                raise _Spoiled
            latest[role_of(tap)] = actual
            advance(len(token_ids))
            return actual

        with ThreadPoolExecutor(max_workers=1) as pool, suppress(_Spoiled):
            try:
                lockstep(self._reference, self._engine, token_ids, self._engine.taps(), meet)
            finally:
                collect(leaving=0)
        return latest.get("logits")

    def compare(self, tap: str, prompt: str, expected: Array, actual: Array, inputs: dict[str, Array]) -> Comparison:
        name = self._engine.precision(tap)
        profile = step_profile(name)
        growth: Array | float = 1.0
        if role_of(tap) in ("q_rope", "k_rope") and profile.rope_doubles_at:
            growth = 1 + np.arange(len(actual)) / profile.rope_doubles_at
        scale = np.sqrt(self._uncancelled_energy(tap, expected, inputs, profile))
        comparison = compare_tap(
            "step",
            tap,
            prompt,
            expected,
            actual,
            profile=name,
            limit=profile.limit,
            least_scale=scale,
            growth=growth,
        )
        if profile.emulation is None:
            return comparison
        x, columns = inputs[PRODUCT_INPUTS[role_of(tap)]], self._column_energy(tap)
        weights, limit = self._model.weights, profile.emulation.limit
        scale_type = profile.emulation.scale_type
        shift, slack = rounding_shift(x, weights.lazy[tap], weights[tap], columns, profile.block, scale_type)
        scale = np.maximum(row_lengths(expected), np.sqrt(np.square(x, dtype=np.float64) @ columns))
        error = unexplained_error(actual - expected, shift, slack, scale)
        if error <= limit:
            # Known rounding accounts for all of it, however unlikely its size.
            comparison = replace(comparison, within_limit=True, position=None)
        return replace(comparison, emulated_error=error, emulated_limit=limit)

    def _uncancelled_energy(
        self, tap: str, expected: Array, inputs: dict[str, Array], profile: StepProfile
    ) -> Array | float:
        """For each row, the sum of the squares of all the terms that were added to make it."""
        role, spec = role_of(tap), self._model.spec

        def heads(role: str) -> Array:
            return _rounded_energy(inputs[role], profile).reshape(len(inputs[role]), -1, spec.head_size)

        energy: Array | float = 0.0
        if role in PRODUCT_INPUTS:
            energy = _rounded_energy(inputs[PRODUCT_INPUTS[role]], profile) @ self._column_energy(tap)
        elif role == "scores":
            keys = heads("k_rope")
            visible = np.cumsum(keys, axis=0) if spec.causal else np.broadcast_to(keys.sum(axis=0), keys.shape)
            energy = np.einsum("thd,thd->ht", heads("q_rope"), visible[:, list(spec.head_map)]) / spec.head_size
        elif role == "context":
            values = heads("v").sum(axis=2).T[list(spec.head_map)]
            energy = np.einsum("hts,hs->t", _rounded_energy(inputs["probs"], profile), values)
        return energy

    def _column_energy(self, tap: str) -> Array:
        if tap not in self._column_energies:
            weight = self._model.weights[tap]
            self._column_energies[tap] = np.einsum("ij,ij->j", weight, weight, dtype=np.float64)
        return self._column_energies[tap]


def _rounded_energy(x: Array, profile: StepProfile) -> Array:
    """The square of the magnitude that sets each element's rounding step: its own, or its block's largest."""
    energy: Array = np.square(x, dtype=np.float64)
    if profile.block > 1:
        energy = energy.reshape(len(x), -1, profile.block).max(axis=2).repeat(profile.block, axis=1)
    return np.maximum(energy, profile.smallest_normal**2, out=energy)
