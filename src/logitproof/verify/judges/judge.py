"""Chooses how each tap of an engine is judged."""

from collections.abc import Sequence
from functools import partial

from logitproof.engines.base import Backend
from logitproof.engines.reference import Reference
from logitproof.formats.stored import Array
from logitproof.graph.operators import Attend, Cache
from logitproof.results.comparison import Comparison
from logitproof.verify.judges.faults import Fault
from logitproof.verify.judges.gain import is_suspicious
from logitproof.verify.judges.noise_judge import NoiseJudge
from logitproof.verify.judges.spans import Span, judgeable_taps
from logitproof.verify.judges.step_judge import StepJudge


class Judge:
    """A step whose inputs were all shown exactly is judged alone, and any other by the noise of the steps behind it."""

    def __init__(self, engine: Backend) -> None:
        self.engine, self._alone, self._by_noise = engine, StepJudge(engine), NoiseJudge(engine)

    def judge(
        self, reference: Reference, span: Span, faults: Sequence[Fault] = (), only: str | None = None
    ) -> list[Comparison]:
        """Compares every tap up to the first that is not finite, or `only` one."""
        taps = [only] if only else judgeable_taps(span)
        alone = list(filter(partial(self._stands_alone, span), taps))
        comparisons = self._alone.judge(reference, span, faults, alone) if alone else []
        comparisons = list(filter(self._is_settled, comparisons))
        by_tap = {each.tap: each for each in comparisons}
        # Only the noise can tell whether a gain is chance. If it is, the step keeps its first judgement.
        if others := [tap for tap in taps if tap not in by_tap or is_suspicious(by_tap[tap])]:
            by_noise = self._by_noise.judge(reference, span, faults, others)
            by_tap |= {each.tap: each for each in by_noise if each.tap not in by_tap or not each.within_limit}
        return [by_tap[tap] for tap in taps if tap in by_tap]

    def routing(self, span: Span, tap: str) -> Array | None:
        """Returns the engine's shares of the experts at a router, or else those with which the span was judged."""
        return span.taps.get(tap, self._by_noise.routings.get(tap))

    def free_outputs(self, span: Span) -> dict[str, Array] | None:
        """Returns the reference's outputs, if judging the span took a whole pass that read nothing of the engine's."""
        is_free = not span.entering and span.taps.keys() <= self._by_noise.outputs.keys()
        return self._by_noise.outputs if is_free else None

    def _is_settled(self, alone: Comparison) -> bool:
        """Says whether judging the step alone was enough, so that its noise need not be measured.

        It is not for a compound step that fails, because how much that amplifies rounding depends on its inputs.
        Nor is it for failing logits, which may have been rounded with a large constant added,
        or for an 8-bit product of unknown kernels whose rounding we could not repeat.
        """
        if not alone.within_limit:
            may_be_shifted = alone.tap == "logits" and self.engine.may_shift_logits
            return not (may_be_shifted or self.engine.model.graph[alone.tap].op.is_compound)
        return self.engine.has_known_kernels or not alone.doubtful

    def _stands_alone(self, span: Span, tap: str) -> bool:
        engine = self.engine
        if not engine.has_exact_taps or span.top_ids(tap) is not None:
            return False
        steps = span.untapped_steps(engine.model.graph, tap)
        if engine.rounding.has_quantized_cache and any(isinstance(step.op, Cache | Attend) for step in steps):
            return False
        is_stored_whole = all(engine.stored_as(name) == "float32" for step in steps for name in (tap, *step.inputs))
        return is_stored_whole and all(step.op.copies or step.op.barely_rounds for step in steps[:-1])
