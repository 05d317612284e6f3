"""Holds an engine to our own steps, one span at a time, and names the cause of each wrong tap."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from logitproof.engines.base import Backend
from logitproof.engines.feeds import LONG_PROMPT, PLAIN, judged_rows, logit_rows
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.recording import Recording
from logitproof.engines.reference import Reference
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.graph.operators import Route
from logitproof.graph.taps import role_of
from logitproof.progress import Advance
from logitproof.results.comparison import Comparison
from logitproof.results.difference import measure
from logitproof.results.findings import FileFault, Finding
from logitproof.results.logits import logit_distance, top_distance
from logitproof.results.vectors import cosine_distance
from logitproof.verify.diagnosis.explanations import Diagnosis, Explanation, noise_multiple
from logitproof.verify.diagnosis.findings import engine_findings, harmful
from logitproof.verify.engine.coverage import unseen_steps, unseen_window
from logitproof.verify.engine.held_model import HeldModel
from logitproof.verify.engine.references.base import EngineRun, Outputs, ReferenceModel
from logitproof.verify.engine.server_cache import UnstatedCache
from logitproof.verify.engine.summary import doubts
from logitproof.verify.file.costs import mean_kls
from logitproof.verify.judges.faults import Fault
from logitproof.verify.judges.judge import Judge
from logitproof.verify.judges.spans import Span, free_outputs, joined_slabs, spans_of, whole_pass
from logitproof.verify.legs import LegReport, PromptOutputs, joined
from logitproof.verify.tolerances import forward_profile

_LEAST_SEARCHED_VALUES = threshold("diagnosis.least_values_in_noise")
_SPARED_UNTAPPED = "The run without taps of some prompts. One of a similar length gave the same bits as with them."


@dataclass(frozen=True)
class _Ended:
    """A run that was judged to its end."""

    last: Span
    """Its last span. If the logits came in slabs, this has only those at which a KL may be measured."""
    slabs: list[Array]
    """All of its output, if that is to be compared with a run without taps."""
    free: dict[str, Array] | None
    """The outputs of a pass that takes nothing from the engine, if judging has made one."""


class StepsReference(ReferenceModel):
    engine: Backend
    compares = "intermediate tensors (taps)"

    def __init__(self, engine: Backend, arithmetic: Reference, held: HeldModel, allow: Collection[str] = ()) -> None:
        """`arithmetic` runs the steps of the `held` model. A cause in `allow` does not end the runs."""
        super().__init__(engine)
        self._reference, self._held, self._allow = _other_than(engine, arithmetic.of(held.model)), held, allow
        self.name = f"the {self._reference.name} reference"
        self._shares_outputs = self._reference.name == arithmetic.name and held.model is engine.model
        self._diagnosis = Diagnosis(self._reference)
        self._unstated_cache = UnstatedCache(self._reference, self._diagnosis)
        self._prompts: list[list[int]] = []
        self._untapped_lengths: set[int] = set()
        """The powers of two around which a prompt has been run without taps."""
        self._suspect: tuple[Judge, Span, Comparison] | None = None
        """The passing tap with the largest error for its noise, in which a fault could hide."""

    def judge(self, runs: Sequence[EngineRun], advance: Advance, known: Outputs) -> list[EngineRun]:
        ended = []
        for run in runs:
            with self.catching_a_crash(run.prompt):
                if not self.crash and self._judge_run(
                    run, advance, known.get(run.prompt) if self._shares_outputs else None
                ):
                    ended.append(run)
        return ended

    def causes(self) -> set[str]:
        explanations = harmful(self._diagnosis.explanations, self._reference.model.graph)
        return {each.cause for each in explanations}.difference(self._allow)

    def findings(self, file: LegReport, kl: float | None) -> LegReport:
        if self._suspect and not self.causes():
            self._diagnosis.look_in_noise(*self._suspect)
        if not self.causes():
            self._unstated_cache.look_in_noise()
        engine, explanations = self.engine, harmful(self._diagnosis.explanations, self._reference.model.graph)
        report = joined(doubts(self.seen.comparisons, engine.rounding), unseen_steps(engine))
        samples = (judged_rows(len(each), engine.model.extent.vocab_size) for each in self._prompts)
        if counts := [len(rows) for rows in samples if rows is not None]:
            report.skip(f"The logits of a long prompt, at all but {min(counts):,} of its positions.")
        if len(explanations) < len(self._diagnosis.explanations):
            report.summary.append("The engine shifts the positions of Q and K alike, which changes no result.")
        report.faults += map(FileFault, self._with_costs(explanations, kl))
        if not self.causes():
            report.add(self._unstated_cache.doubt())
        if kl is not None and not explanations and engine.rounding.has_quantized_cache:
            cache = f"The {engine.rounding.cache_type} KV cache"
            report.summary.append(f"{cache}, with the engine's other rounding, costs a mean KL of {kl:.2g}.")
        causes = {each.finding.cause for each in file.faults + report.faults}
        if "sliding_window" not in causes and (window := unseen_window(engine)):
            report.warn(window)
        report.summary += self._held.notes
        return report

    def file_leg(self, file: LegReport, engine_leg: LegReport) -> LegReport:
        if self.engine.computes_here:
            return file
        return replace(file, faults=self._held.file_faults(file, engine_leg, self.engine))

    def declaring(self, declaration: Mapping[str, str]) -> ReferenceModel | None:
        engine = self.engine.declaring(declaration)
        if engine.rounding == self.engine.rounding:
            return None
        # This stops at the first wrong span and looks for no cause, so most declarations cost little.
        with closing(spans_of(engine, "", *engine.own_prompts.values())) as spans:
            judge = Judge(engine)
            is_right = all(each.within_limit for span in spans for each in judge.judge(self._reference, span))
        return StepsReference(engine, self._reference, self._held) if is_right else None

    def _judge_run(self, run: EngineRun, advance: Advance, known: PromptOutputs | None) -> bool:
        """Returns whether the run was judged to its end."""
        engine = self.engine
        if run.feed == PLAIN:
            self._prompts.append(run.token_ids)
        if (shown := engine.fed(run.token_ids, run.feed)) is None:
            unfit = f"The engine {run.feed.label}: this model or its cache does not allow that."
            self.seen.skip(
                f"The prompt {run.prompt!r}: the engine showed nothing of it." if run.feed == PLAIN else unfit
            )
            return False
        with nullcontext() if shown is engine else shown:
            ended = self._judge_spans(run, shown, advance, known)
        if ended is None:
            return False
        if ended.slabs:
            self._compare_untapped(run, ended.slabs)
        if run.feed == PLAIN:
            self._compare_outputs(ended, known)
            del ended
            if shown is not engine and engine.taps_change_graph and len(run.token_ids) <= LONG_PROMPT:
                self._judge_first_call(run, shown.chunks[0])
        return True

    def _judge_first_call(self, run: EngineRun, tokens: int) -> None:
        """Judges the opening of a prompt that was split for its many logits, in the ways that need a single call."""
        opening = EngineRun(f"{run.prompt}, in its first call alone", run.token_ids[:tokens])
        if ended := self._judge_spans(opening, self.engine, lambda _: None):
            self._compare_untapped(opening, ended.slabs)
        self.seen.skip(
            f"The attention scores of {run.prompt!r}, and its run without taps, after its first {tokens} tokens. "
            "Its logits are too many for one call."
        )

    def _judge_spans(
        self, run: EngineRun, shown: Backend, advance: Advance, known: PromptOutputs | None = None
    ) -> _Ended | None:
        """Judges each span as the engine shows it, so that no more than a block's taps wait."""
        graph, tokens = self.engine.model.graph, len(run.token_ids)
        rows = logit_rows(tokens, graph.vocab_size)
        kept, slabs, done = list[Span](), list[Array](), set[int]()
        with closing(spans_of(shown, run.prompt, run.token_ids)) as spans:
            for span in spans:
                with self._reference.model.weights.cache.for_one_block():
                    comparisons = (judge := Judge(shown)).judge(self._reference, span)
                    is_finite = self._take(judge, span, comparisons)
                advance(tokens * len(set(span.stages) - done))
                done.update(span.stages)
                if not is_finite:
                    self.seen.inconclusive(f"The steps of {run.prompt!r} after its first value that is not finite.")
                    return None
                if graph.output in span.taps and shown is self.engine and shown.taps_change_graph:
                    slabs.append(span.taps[graph.output])
                if span.is_slab and rows is not None:
                    kept.append(span.with_logits_at(np.union1d(rows, known.rows) if known else rows))
                if span.taps.keys().isdisjoint(graph.outputs):
                    # This frees the block's taps before the next block's arrive.
                    span = replace(span, entering={}, taps={})
        return _Ended(joined_slabs(kept), slabs, None) if kept else _Ended(span, slabs, judge.free_outputs(span))

    def _take(self, judge: Judge, span: Span, comparisons: list[Comparison]) -> bool:
        """Records and explains a span's comparisons. Returns whether its values are finite, so that more can follow."""
        self.seen.comparisons += comparisons
        if wrong := [each for each in comparisons if not each.within_limit and _is_judgeable(each)]:
            self._unstated_cache.explain(judge, span, wrong)
        self.experts.add_span(self.engine.model.graph, judge, span)
        for each in comparisons:
            self.seen.add_shares_of_limit(each, span.rows(each.tap))
            if span.taps[each.tap].size >= _LEAST_SEARCHED_VALUES and self._could_hide_a_fault(judge, each):
                self._suspect = judge, span, each
            self._unstated_cache.weigh(judge, span, each)
        return not span.first_spoiled and all(map(_is_judgeable, comparisons))

    def _could_hide_a_fault(self, judge: Judge, comparison: Comparison) -> bool:
        """Says whether a passing tap is more worth a search than the suspect so far."""
        if not comparison.within_limit or (comparison.noise or 0) <= threshold("diagnosis.noise_that_can_hide"):
            return False
        # A trace may declare more rounding than it has, and a quantized cache's noise can hide a large fault.
        is_wide = self.engine.declared or judge.engine.rounding.has_quantized_cache
        least = 0 if is_wide else threshold("diagnosis.suspicious_multiple")
        # A fault can also hide in the tokens that were left out for a router's near ties.
        most = (self._suspect[2].unsure, noise_multiple(self._suspect[2])) if self._suspect else (False, least)
        return (comparison.unsure, noise_multiple(comparison)) > most

    def _needs_untapped_run(self, tokens: int) -> bool:
        """Says whether a run without taps could use kernels that no such run has used yet.

        Kernels are chosen by shapes, and an expert's shape depends on the tokens. Only the pinned build on a large
        model is spared the run: after a prompt of a similar length, and if reading taps has never changed a bit.
        """
        model, has_changed = self.engine.model, self.seen.metrics.get("engine.untapped_logprob_gap") != 0
        is_spared = (
            self.engine.has_known_kernels and model.weights.is_large and not (has_changed or model.graph.ops(Route))
        )
        return not (is_spared and tokens.bit_length() in self._untapped_lengths)

    def _compare_untapped(self, run: EngineRun, slabs: Sequence[Array]) -> None:
        """Checks that the engine gives the same result when no tensor is read from it."""
        if not self._needs_untapped_run(len(run.token_ids)):
            if _SPARED_UNTAPPED not in self.seen.not_checked:
                self.seen.skip(_SPARED_UNTAPPED)
            return
        self._untapped_lengths.add(len(run.token_ids).bit_length())
        engine = self.engine
        profile, output = forward_profile(), engine.model.graph.output
        untapped = engine.trace(run.token_ids, [output])[output]
        if output == "pooled":
            moved = measure(slabs[0], untapped).relative_error
            differs, difference = moved > profile.tap_limit, f"the vector moves by {moved:.2g} of its length"
        else:
            pairs = zip(
                slabs, np.split(untapped, np.cumsum([len(each) for each in slabs[:-1]], dtype=int)), strict=True
            )
            gaps = (logit_distance(*pair).logprob_error.max() for pair in pairs if not np.array_equal(*pair))
            gap = float(max(gaps, default=0.0))
            metrics = self.seen.metrics
            metrics["engine.untapped_logprob_gap"] = max(gap, metrics.get("engine.untapped_logprob_gap", 0.0))
            differs, difference = gap > profile.logprob_limit, f"a log-probability moves by {gap:.2g}"
        if differs and self.engine.has_known_kernels:
            self.seen.inconclusive(
                f"The engine as it runs when no tensor is read from it: on {run.prompt!r}, {difference}."
            )
        elif differs:
            # A GPU fuses many steps when no tensor is read between them, so that run is judged by its result.
            with Recording(self.engine, self.engine.rounding, [len(run.token_ids)]) as recording:
                recording.add(output, untapped)
                alone = EngineRun(f"{run.prompt}, without taps", run.token_ids)
                self._judge_spans(alone, recording, lambda _: None)

    def _compare_outputs(self, ended: _Ended, known: PromptOutputs | None) -> None:
        """Measures the engine's outputs against a pass of the reference that takes nothing from the engine."""
        last, outputs = ended.last, ended.free
        if not last.taps.keys() & {"logits", "pooled"}:
            return
        if outputs is None and known:
            is_whole = bool(np.isin(last.rows("logits"), known.rows).all())
            # A sound engine is measured on the tokens that the file leg has run. A fault may show only at later ones.
            if is_whole or not (self._diagnosis.explanations or last.top_ids("logits") is not None):
                outputs = dict(known.taps)
                if "logits" in last.taps.keys() & outputs.keys():
                    last = last.with_logits_at(known.rows)
                    outputs["logits"] = outputs["logits"][np.isin(known.rows, last.rows("logits"))]
        if outputs is None:
            outputs = free_outputs(self._reference, replace(self._whole(last.token_ids.tolist()), sample=last.sample))
        if len(last.taps.get("logits", ())) and "logits" in outputs:
            ours, theirs = outputs["logits"], last.taps["logits"]
            if (top_ids := last.top_ids("logits")) is not None:
                distance = top_distance(ours, top_ids, theirs, may_be_shifted=last.may_shift_logits)
            else:
                distance = logit_distance(ours, theirs)
            self.seen.add_distance("engine", last.prompt, distance, last.rows("logits"))
        if "pooled" in last.taps and "pooled" in outputs:
            self.seen.cosine_distances.append(cosine_distance(outputs["pooled"], last.taps["pooled"]))

    def _with_costs(self, explanations: list[Explanation], whole_kl: float | None) -> list[Finding]:
        """Returns the findings, each with its KL. One that cannot be planted gets the engine's whole KL."""
        found = engine_findings(explanations, self.engine.model.graph)
        if "logits" not in self.engine.model.graph:
            return [each for each, _ in found]

        def logits(faults: Sequence[Fault], token_ids: list[int]) -> Array:
            return free_outputs(self._reference, self._whole(token_ids), faults)["logits"]

        runs = [partial(logits, faults) for _, faults in found if faults]
        costs = iter(mean_kls(partial(logits, ()), runs, self._prompts))
        return [replace(each, kl=next(costs) if faults else whole_kl) for each, faults in found]

    def _whole(self, token_ids: list[int]) -> Span:
        return whole_pass(self.engine.model.graph, token_ids, self.engine.positions)


def _other_than(engine: Backend, reference: Reference) -> Reference:
    """Returns arithmetic that is not the engine's own, because a backend compared with itself would always pass."""
    if engine.name != reference.name:
        return reference
    from logitproof.engines.torch_backend import TorchBackend

    return TorchBackend(engine.model) if engine.name == NumpyBackend.name else NumpyBackend(engine.model)


def _is_judgeable(comparison: Comparison) -> bool:
    """Says whether the reference is finite. If it is not, the engine cannot be blamed for the same."""
    expected = comparison.difference.expected
    return not expected.nan_count and not (expected.inf_count and role_of(comparison.tap) != "scores")
