"""Judges the taps whose inputs an engine did not show, by how far rounding alone would move each.

The steps between two taps can amplify rounding by any amount, so that is measured: the reference runs them again with
random errors of the engine's precision at every step.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from logitproof.engines.base import Backend
from logitproof.engines.reference import Reference
from logitproof.engines.rounding import CACHE_LEVELS, Precision, Rounding, coarsest
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.graph.compression import Select
from logitproof.graph.numpy_ops import NumpyCall
from logitproof.graph.operators import Cache, Route, WeightedSum
from logitproof.graph.rope import Rope
from logitproof.graph.scans import DeltaRule
from logitproof.graph.taps import layer_of
from logitproof.results.comparison import Comparison
from logitproof.results.logits import row_constants
from logitproof.verify.judges.faults import Fault
from logitproof.verify.judges.gain import can_have_gain, drawn_gain, judged_by_gain, sure_gain
from logitproof.verify.judges.head_input import HeadInput, has_final_norm
from logitproof.verify.judges.noise import (
    STEP_SIGMAS,
    Noise,
    angle_spread,
    cache_spread,
    choice_margins,
    compare_to_noise,
    could_be_chance,
    multiples_of,
    rounding_spread,
    token_energy,
)
from logitproof.verify.judges.recurrent_rounding import is_recurrent, roughly
from logitproof.verify.judges.spans import Span, is_spoiled, rerun
from logitproof.verify.tolerances import span_profile


@dataclass(frozen=True)
class _NearTies:
    """Marks the tokens for which rounding could change a router's or an indexer's choice."""

    tokens: Array
    choosing: Array
    """These tokens have a choice at all. For an indexer they may be only a prompt's last few."""

    def share_of_choices(self, left_out: Array, positions: Array) -> float:
        return float((left_out & self.tokens[positions]).sum() / max(self.choosing[positions].sum(), 1))


class NoiseJudge:
    def __init__(self, engine: Backend) -> None:
        self._engine, self._graph = engine, engine.model.graph
        self.routings: dict[str, Array] = {}
        """The reference's choice of experts, at each router that it has run without a fault."""
        self.outputs: dict[str, Array] = {}
        """The logits and the pooled vector of its latest run without a fault."""

    def judge(self, reference: Reference, span: Span, faults: Sequence[Fault], taps: Sequence[str]) -> list[Comparison]:
        profile, clean, margins = span_profile(), dict[str, Array](), dict[str, Array]()

        def keep(call: NumpyCall, value: Array) -> Array:
            tap, op = call.step.tap, call.step.op
            if tap in taps or isinstance(op, Route | Select):
                clean[tap] = span.as_shown(tap, value)
            if isinstance(op, Route | Select):
                margins[tap], clean[tap + ".input"] = choice_margins(op, call), call.inputs[0]
            if isinstance(op, Route) and not faults:
                self.routings[tap] = value
            if tap in self._graph.outputs and not faults:
                self.outputs[tap] = value
            return span.carried(tap, value)

        rerun(reference, span, keep, faults, taps)
        energies: dict[str, list[Array]] = defaultdict(list)
        gains: dict[str, list[float]] = defaultdict(list)
        comparisons: dict[str, Comparison] = {}
        doubted = list(taps)
        for seeds in (range(profile.draws), range(profile.draws, profile.draws_before_failing)):
            for seed in seeds:
                self._draw(reference, span, faults, doubted, Noise(seed), clean, energies, gains)
            noise = {tap: np.mean(draws, axis=0) for tap, draws in energies.items()}
            near_ties = {
                tap: _NearTies(
                    margin < STEP_SIGMAS * np.sqrt(2 * noise[tap + ".input"] / clean[tap + ".input"].shape[1]),
                    choosing=np.isfinite(margin),
                )
                for tap, margin in margins.items()
                if tap + ".input" in noise
            }
            for tap in doubted:
                comparison = self._compare(span, tap, clean[tap], noise[tap], near_ties)
                if seeds.stop == profile.draws_before_failing and self._could_be_a_jump(span, comparison):
                    over = multiples_of(comparison) > profile.row_limit
                    with_jumps = np.maximum(noise[tap], self._noise_with_jumps(reference, span, faults, tap, clean))
                    comparison = self._compare(span, tap, clean[tap], np.where(over, with_jumps, noise[tap]), near_ties)
                if comparison.within_limit and tap in gains:
                    comparison = self._with_gain(span, comparison, clean[tap], gains[tap])
                position = comparison.position
                comparisons[tap] = replace(
                    comparison, position=None if position is None else int(span.rows(tap)[position])
                )
            doubted = [tap for tap in doubted if could_be_chance(comparisons[tap])]
            if not doubted:
                break
        return list(comparisons.values())

    def _compare(
        self, span: Span, tap: str, expected: Array, noise: Array, near_ties: dict[str, _NearTies]
    ) -> Comparison:
        """Compares a tap. `near_ties` has an entry for each router or indexer."""
        actual, positions = span.shown(tap, expected), span.rows(tap)
        comparison = compare_to_noise(tap, span.prompt, expected, actual, noise)
        steps = span.untapped_steps(self._graph, tap) if near_ties and not comparison.within_limit else []
        own, reached = np.zeros((2, len(span.token_ids)), bool)
        for number, step in enumerate(steps):
            if step.tap in near_ties:
                own |= near_ties[step.tap].tokens
                # Through a later step's KV cache or other state, another choice reaches every later token.
                if any(later.op.stateful for later in steps[number:]):
                    reached |= np.maximum.accumulate(near_ties[step.tap].tokens)
        if own.any():
            assert comparison.by_position is not None
            # Another choice of keys makes a selection or a mask infinitely wrong. It never makes a NaN.
            is_excusable = np.isfinite(comparison.by_position) | (not is_spoiled(tap, actual))
            over = (multiples_of(comparison) > span_profile().typical_limit) & is_excusable
            for excused, unsure in ((own[positions], False), ((own | reached)[positions], True)):
                left_out = excused & over
                again = compare_to_noise(tap, span.prompt, expected, actual, noise, left_out)
                shares = (near_ties[x.tap].share_of_choices(left_out, positions) for x in steps if x.tap in near_ties)
                too_many = bool(max(left_out.mean(), *shares) > threshold("noise.most_left_out"))
                comparison = replace(again, left_out=int(left_out.sum()), unsure=unsure or too_many)
                if comparison.within_limit:
                    break
        return comparison

    def _could_be_a_jump(self, span: Span, comparison: Comparison) -> bool:
        """Says whether only single tokens fail, after a delta net.

        A head's output there can nearly cancel, and its norm then magnifies whichever direction rounding left it in.
        """
        if comparison.within_limit or not could_be_chance(comparison):
            return False
        steps = span.untapped_steps(self._graph, comparison.tap)
        is_usual_token_right = np.median(multiples_of(comparison)) <= span_profile().typical_limit
        return bool(is_usual_token_right) and any(isinstance(step.op, DeltaRule) for step in steps[:-1])

    def _noise_with_jumps(
        self, reference: Reference, span: Span, faults: Sequence[Fault], tap: str, clean: dict[str, Array]
    ) -> Array:
        """Measures each token's noise with larger errors, which set off a jump that a few draws would miss.

        The result is scaled back down, so a token that responds in proportion gets the same noise as before.
        """
        magnified, draws = threshold("noise.magnified_for_jumps"), span_profile().draws_before_failing
        energies: dict[str, list[Array]] = defaultdict(list)
        for seed in range(draws, 2 * draws):
            self._draw(reference, span, faults, [tap], Noise(seed, magnified), clean, energies, defaultdict(list))
        return np.asarray(np.mean(energies[tap], axis=0) / magnified**2)

    def _with_gain(self, span: Span, passed: Comparison, expected: Array, drawn: Sequence[float]) -> Comparison:
        actual = span.shown(passed.tap, expected)
        if self._needs_head(span, passed.tap):
            return judged_by_gain(replace(passed, gain=self._head.gain(expected, actual)), drawn, size=1)
        size = float(np.median(multiples_of(passed)))
        return judged_by_gain(replace(passed, gain=sure_gain(passed.tap, expected, actual)), drawn, size)

    def _needs_head(self, span: Span, tap: str) -> bool:
        """Says whether the tap holds whole rows of logits, with the noise of blocks that round in them."""
        if tap != "logits" or span.top_ids(tap) is not None:
            return False
        has_blocks = any(layer_of(step.tap) is not None for step in span.untapped_steps(self._graph, tap))
        return has_blocks and self._engine.rounding != Rounding() and has_final_norm(self._engine.model)

    @cached_property
    def _head(self) -> HeadInput:
        return HeadInput(self._engine.model)

    def _draw(
        self,
        reference: Reference,
        span: Span,
        faults: Sequence[Fault],
        taps: Sequence[str],
        noise: Noise,
        clean: dict[str, Array],
        energies: dict[str, list[Array]],
        gains: dict[str, list[float]],
    ) -> None:
        def observe(call: NumpyCall, value: Array) -> Array:
            if (tap := call.step.tap) + ".input" in clean:
                energies[tap + ".input"].append(token_energy(call.inputs[0] - clean[tap + ".input"]))
                # Another choice of experts is not noise to allow for. Such tokens are left out as near ties.
                value = np.where(((value != 0) == (clean[tap] != 0)).all(axis=1, keepdims=True), value, clean[tap])
            if call.step.op.gives_numbers:
                energies[tap].append(np.zeros(len(value)))
                return span.carried(tap, clean.get(tap, value))
            # A fault that is planted in this step's value would be lost by computing it again.
            if is_recurrent(call.step.op) and not any(call.step.role in (fault.roles or ()) for fault in faults):
                value = roughly(call, noise)
            value = noise.of_size(value, self._own_spread(call, value))
            if tap in clean:
                noisy = span.as_shown(tap, value)
                if tap == "logits" and span.may_shift_logits:
                    written_in = coarsest([self._engine.rounding.everywhere, self._engine.stored_as(tap)])
                    noisy = noise.of_shifting(noisy, clean[tap], row_constants(clean[tap], span.taps[tap]), written_in)
                energies[tap].append(token_energy(noisy - clean[tap]))
                if can_have_gain(call.step.op):
                    measure = self._head.gain if self._needs_head(span, tap) else partial(drawn_gain, tap)
                    gains[tap].append(measure(clean[tap], noisy))
            value = span.carried(tap, value)
            precision = self._input_precision(tap)
            exact = tap == "logits" or (precision == "float32" and tap not in span.taps)
            return value if exact else noise.of_rounding(value, precision)

        rerun(reference, span, observe, faults, taps, lambda tap, x: noise.of_rounding(x, self._input_precision(tap)))

    def _own_spread(self, call: NumpyCall, value: Array) -> Array:
        precision, op = self._engine.precision(call.step.tap), call.step.op
        if isinstance(op, Cache) and (levels := CACHE_LEVELS.get(self._engine.rounding.cache_type)):
            return cache_spread(value, levels)
        # An 8-bit product rounds its inputs only.
        spread = rounding_spread(value, "float32" if precision.startswith("int8") else precision)
        if isinstance(op, Rope) and op.applied:
            return np.asarray(spread + np.abs(value) * call.positions[:, None].astype(np.float32) * angle_spread())
        if isinstance(op, WeightedSum) and precision == "float16":
            # Flash attention on a CPU adds up the values in float16.
            earlier_keys = np.arange(len(value), dtype=np.float32)[:, None]
            return np.asarray(spread * np.sqrt(1 + earlier_keys / threshold("noise.keys_for_flash_error")))
        return spread

    def _input_precision(self, tap: str) -> Precision:
        """Returns the coarsest precision in which the tap was stored, or in which any later step reads it."""
        # A product's precision is that of what it multiplies, not of the routing.
        readers = [] if isinstance(self._graph[tap].op, Route) else [step.tap for step in self._graph.readers[tap]]
        precisions = [self._engine.precision(reader) for reader in readers or [tap]] + [self._engine.stored_as(tap)]
        return coarsest(precisions)
