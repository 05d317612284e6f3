"""Judges an engine that shows only some taps, by how far rounding alone would move each.

The steps between two taps can amplify rounding by any amount, so that is measured: the reference runs them again with
random errors of the engine's precision at every step.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from logitproof.engines.base import Backend, Precision, Reference
from logitproof.formats.stored import Array
from logitproof.graph.taps import EMBED_STAGE, STREAM, layer_of, order_of, role_of, tap_name
from logitproof.results.comparison import Comparison
from logitproof.verify.diagnosis.faults import Fault
from logitproof.verify.engine.noise import (
    STEP_SIGMAS,
    Noise,
    angle_spread,
    compare_to_noise,
    could_be_chance,
    rounding_spread,
    token_energy,
)
from logitproof.verify.engine.spans import Seen, Span, last_judgeable, rerun
from logitproof.verify.tolerances import span_profile, step_profile


class NoiseJudge:
    def __init__(self, engine: Backend) -> None:
        self._engine, self._spec = engine, engine.model.spec

    def judge(
        self, reference: Reference, span: Span, faults: Sequence[Fault] = (), only: str | None = None
    ) -> list[Comparison]:
        """Of every tap, or `only` one, up to the first that is not finite."""
        profile, until = span_profile(), only or last_judgeable(span)
        clean: dict[str, Array] = {}
        margins: dict[str, Array] = {}

        def keep(tap: str, value: Array, seen: Seen) -> Array:
            if (tap in span.taps and only in (None, tap)) or role_of(tap) == "routing":
                clean[tap] = span.as_shown(tap, value)
            if role_of(tap) == "routing" and self._spec.experts_used < self._spec.experts:
                ranked = np.sort(seen["router"], axis=1)
                margins[tap] = ranked[:, -self._spec.experts_used] - ranked[:, -self._spec.experts_used - 1]
                clean[tap + ".input"] = seen["router"]
            return span.carried(tap, value)

        rerun(reference, span, keep, faults, until)
        energies: dict[str, list[Array]] = defaultdict(list)
        comparisons: dict[str, Comparison] = {}
        doubted = [tap for tap in clean if tap in span.taps and only in (None, tap)]
        for seeds in (range(profile.draws), range(profile.draws, profile.draws_before_failing)):
            for seed in seeds:
                self._draw(reference, span, faults, doubted[-1], Noise(seed), clean, energies)
            noise = {tap: np.mean(draws, axis=0) for tap, draws in energies.items()}
            torn = {
                tap: margin < STEP_SIGMAS * np.sqrt(2 * noise[tap + ".input"] / self._spec.experts)
                for tap, margin in margins.items()
                if tap + ".input" in noise
            }
            comparisons |= {tap: self._compare(span, tap, clean[tap], noise[tap], torn) for tap in doubted}
            doubted = [tap for tap in doubted if could_be_chance(comparisons[tap])]
            if not doubted:
                break
        return list(comparisons.values())

    def _compare(self, span: Span, tap: str, expected: Array, noise: Array, torn: dict[str, Array]) -> Comparison:
        """`torn` marks, for each router, the tokens for which rounding could change its choice."""
        actual, positions = span.shown(tap, expected), span.positions(tap)
        comparison = compare_to_noise(tap, span.prompt, expected, actual, noise)
        steps = span.untapped_steps(self._engine.model, tap) if torn and not comparison.within_limit else set()
        own, reached = np.zeros((2, len(span.entering)), bool)
        for routing in sorted(steps & torn.keys(), key=order_of):
            own |= torn[routing]
            # Through the attention of a later block, another choice reaches every later token.
            if any(role_of(step) == "cache_v" and order_of(step) > order_of(routing) for step in steps):
                reached |= np.maximum.accumulate(torn[routing])
        if own.any():
            assert comparison.by_position is not None
            over = (comparison.by_position > comparison.limit * _typical_share()) & np.isfinite(comparison.by_position)
            for excused, unsure in ((own[positions], False), ((own | reached)[positions], True)):
                left_out = excused & over
                again = compare_to_noise(tap, span.prompt, expected, actual, noise, left_out)
                comparison = replace(again, left_out=int(left_out.sum()), unsure=unsure or left_out.mean() > 1 / 4)
                if comparison.within_limit:
                    break
        position = comparison.position
        return replace(comparison, position=None if position is None else int(positions[position]))

    def _draw(
        self,
        reference: Reference,
        span: Span,
        faults: Sequence[Fault],
        until: str,
        noise: Noise,
        clean: dict[str, Array],
        energies: dict[str, list[Array]],
    ) -> None:
        def meet(tap: str, value: Array, seen: Seen) -> Array:
            if role_of(tap) == "routing" and tap in clean:
                if tap + ".input" in clean:
                    energies[tap + ".input"].append(token_energy(tap, seen["router"] - clean[tap + ".input"]))
                # Another choice is not noise to allow for; those tokens are dealt with apart.
                value = np.where(((value != 0) == (clean[tap] != 0)).all(axis=1, keepdims=True), value, clean[tap])
            value = noise.of_size(value, self._own_spread(tap, value))
            if tap in clean:
                energies[tap].append(token_energy(tap, span.as_shown(tap, value) - clean[tap]))
            value = span.carried(tap, value)
            precision = self._input_precision(tap)
            exact = tap == "logits" or (precision == "float32" and tap not in span.taps)
            return value if exact else noise.of_rounding(value, precision)

        if span.stages[0] != EMBED_STAGE:
            stream = tap_name(span.stages[0] - 1, "resid_post") if span.stages[0] else "embed"
            span = replace(span, entering=noise.of_rounding(span.entering, self._input_precision(stream)))
        rerun(reference, span, meet, faults, until)

    def _own_spread(self, tap: str, value: Array) -> Array:
        precision, role = self._engine.precision(tap), role_of(tap)
        # An 8-bit product rounds its inputs only.
        spread = rounding_spread(value, "float32" if precision.startswith("int8") else precision)
        position = np.arange(len(value), dtype=np.float32)[:, None]
        if role in ("q_rope", "k_rope"):
            return np.asarray(spread + np.abs(value) * position * angle_spread())
        if role == "context" and precision == "float16":
            # Flash attention on a CPU adds up the values in float16.
            return np.asarray(spread * np.sqrt(1 + position / 4))
        return spread

    def _input_precision(self, tap: str) -> Precision:
        """The coarsest with which any later step reads the tap."""
        spec, role, stage = self._spec, role_of(tap), self._spec.stage_of(tap)
        if role in ("embed", "resid_post"):
            readers = [spec.tap_in(stage + 1, "attn_norm" if stage + 1 < spec.layers else "final_norm")]
        else:
            roles = [each for each, inputs in spec.inputs.items() if role in inputs and role != STREAM]
            # A product's precision is that of what it multiplies, not of the routing.
            readers = [tap_name(layer_of(tap), each) for each in roles] if role != "routing" else []
        precisions = [self._engine.precision(reader) for reader in readers or [tap]]
        return max(precisions, key=lambda name: (step_profile(name).limit, step_profile(name).block))


def _typical_share() -> float:
    return span_profile().typical_limit / span_profile().row_limit
