"""Chooses how each tap of an engine is judged."""

from collections.abc import Sequence
from functools import partial

from logitproof.engines.base import Backend, Reference
from logitproof.results.comparison import Comparison
from logitproof.verify.diagnosis.faults import Fault
from logitproof.verify.engine.noise_judge import NoiseJudge
from logitproof.verify.engine.spans import Span, judgeable_taps
from logitproof.verify.engine.step_judge import StepJudge


class Judge:
    """A step whose inputs were all shown exactly is judged alone, and any other by the noise of the steps behind it."""

    def __init__(self, engine: Backend) -> None:
        self._engine, self._alone, self._by_noise = engine, StepJudge(engine), NoiseJudge(engine)

    def judge(
        self, reference: Reference, span: Span, faults: Sequence[Fault] = (), only: str | None = None
    ) -> list[Comparison]:
        """Of every tap up to the first that is not finite, or of `only` one."""
        taps = [only] if only else judgeable_taps(span)
        alone = list(filter(partial(self._stands_alone, span), taps))
        comparisons = self._alone.judge(reference, span, faults, alone) if alone else []
        # How much a compound step amplifies rounding depends on its inputs, so one that fails alone has that measured.
        graph = self._engine.model.graph
        comparisons = [each for each in comparisons if each.within_limit or not graph[each.tap].op.is_compound]
        if others := [tap for tap in taps if tap not in {each.tap for each in comparisons}]:
            comparisons += self._by_noise.judge(reference, span, faults, others)
        return sorted(comparisons, key=lambda each: taps.index(each.tap))

    def _stands_alone(self, span: Span, tap: str) -> bool:
        if not self._engine.has_exact_taps or (span.sample and tap == "logits"):
            return False
        return all(
            step.op.copies or step.op.barely_rounds for step in span.untapped_steps(self._engine.model.graph, tap)[:-1]
        )
