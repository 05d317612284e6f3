"""Runs the prompts through the file, and through its source, to show where they first differ and what that costs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from logitproof.engines.executor import batches
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import Probes
from logitproof.engines.reference import Reference
from logitproof.formats.stored import Array
from logitproof.formats.tensor_types import is_quantized
from logitproof.graph.taps import role_of
from logitproof.model.model import NativeModel
from logitproof.progress import Advance, progress_bar
from logitproof.results.result import worst_by_layer
from logitproof.verify.file.costs import file_costs
from logitproof.verify.file.forward import PassComparison, all_logits, compare_passes, outputs_together, share_passes
from logitproof.verify.file.openings import kl_openings
from logitproof.verify.file.perplexity import judge_perplexity, prose_ids
from logitproof.verify.file.steps import compare_steps
from logitproof.verify.file.weights.rounding import WeightMatch, WeightPair
from logitproof.verify.legs import LegReport, PromptOutputs, joined

if TYPE_CHECKING:
    from logitproof.verify.file.survey import Survey

_MOST_TOKENS_TOGETHER, _MOST_LOGITS_TOGETHER = 1024, 2**26
_PROSE = "\0plain prose"


class FilePasses:
    """The file leg's forward passes. This base class runs none, which suits a file that nothing else can run."""

    def __init__(self, probes: Probes) -> None:
        self._probes, self._seen = probes, LegReport()
        self.tokens = 0
        """How many tokens the passes report to the progress bar."""
        self._tokens_together = 0

    def groups(self) -> list[dict[str, list[int]]]:
        """Returns the groups of prompts that go through each block together."""
        ids = self._probes.token_ids
        groups = batches(ids, lambda prompt: len(ids[prompt]), self._tokens_together)
        return [{prompt: ids[prompt] for prompt in group} for group in groups]

    def run(self, prompts: Mapping[str, list[int]], advance: Advance) -> dict[str, PromptOutputs]:
        """Returns the reference's outputs on the file, if they were computed, so that the engine leg can use them."""
        return {}

    def report(self, stored: LegReport) -> LegReport:
        """Returns the whole file leg, of which `stored` is the part that needs no prompt."""
        return stored


class ReferencePasses(FilePasses):
    """Runs the file with our own steps: beside its source, or without one on plain prose for its perplexity."""

    def __init__(self, reference: Reference, source: NativeModel | None, probes: Probes) -> None:
        super().__init__(probes)
        file, graph = reference.model, reference.model.graph
        self._file, self._source, self._reference = file, source, reference.of(file).sampling()
        self._prose = prose_ids(file, probes.room) if probes.room and not source and "logits" in graph else []
        self._lengths = {prompt: len(ids) for prompt, ids in probes.token_ids.items()}
        """How many of each prompt's tokens are run."""
        self._survey: Survey | None = None
        self._first_outputs: dict[str, PromptOutputs] | None = None
        # A setting that differs may show only at late positions.
        if file.weights.is_large and not (source and compare_steps(source, file)):
            self._lengths = kl_openings(graph, self._lengths)
        self.tokens = sum(self._lengths.values()) if source else 0
        # A small model stays in memory, and takes its prompts one by one.
        if file.weights.is_large:
            self._tokens_together = min(_MOST_TOKENS_TOGETHER, _MOST_LOGITS_TOGETHER // graph.vocab_size)

    def groups(self) -> list[dict[str, list[int]]]:
        ids = self._probes.token_ids
        groups = batches(ids, lambda prompt: self._lengths.get(prompt, 0), self._tokens_together)
        return [{prompt: ids[prompt] for prompt in group} for group in groups]

    def read_weights(self, *, for_engine: bool) -> Mapping[WeightPair, WeightMatch]:
        """Runs a large model's first group of prompts ahead, and returns the comparisons that were made on the way."""
        file, source = self._file, self._source
        has_same_shapes = source is None or _matrix_shapes(source) == _matrix_shapes(file)
        if not (file.weights.is_large and has_same_shapes and self._reference.name == NumpyBackend.name):
            return {}
        from logitproof.verify.file.survey import Survey

        self._survey = Survey(file, source, sketches=for_engine or source is None)
        for group in self.groups()[:1]:
            tokens = sum(self._lengths.get(prompt, 0) for prompt in group)
            with progress_bar("Reading weights", tokens * len(file.graph.stages) if source else None) as advance:
                self._first_outputs = self.run(group, advance)
            self.tokens = max(self.tokens - tokens, 0)
        return self._survey.matches

    def run(self, prompts: Mapping[str, list[int]], advance: Advance) -> dict[str, PromptOutputs]:
        if (outputs := self._first_outputs) is not None:
            self._first_outputs = None
            return outputs
        cut = {prompt: ids[: self._lengths[prompt]] for prompt, ids in prompts.items() if prompt in self._lengths}
        if self._source:
            compared = self._compared(self._reference.of(self._source), cut, advance)
            for prompt, passes in compared.items():
                self._seen.comparisons += passes.comparisons
                rows = self._reference.logit_rows(len(cut[prompt]))
                self._seen.add_outputs("file", prompt, passes.expected, passes.actual, rows)
            made = {prompt: passes.actual for prompt, passes in compared.items()}
        else:
            prose = next((prompt for prompt, ids in prompts.items() if ids == self._prose), None)
            if prose is None and not self._file.weights.is_large:
                return {}
            if self._prose:
                cut[prose or _PROSE] = self._prose
            made = self._alone(cut)
            if self._prose:
                self._seen, self._prose = self._perplexity(made[prose or _PROSE]), []
        outputs = {prompt: PromptOutputs(taps, self._rows(len(cut[prompt]))) for prompt, taps in made.items()}
        return {prompt: outputs.get(prompt) or PromptOutputs({}, np.arange(0)) for prompt in prompts}

    def _compared(
        self, source: Reference, prompts: Mapping[str, list[int]], advance: Advance
    ) -> dict[str, PassComparison]:
        if self._survey is None:
            return compare_passes(source, self._reference, prompts, advance)
        with self._survey.multiplying() as multiply:
            return share_passes(self._reference, source, prompts, multiply, advance)

    def _alone(self, prompts: Mapping[str, list[int]]) -> dict[str, dict[str, Array]]:
        if self._survey is None:
            return outputs_together(self._reference, prompts)
        with self._survey.multiplying() as multiply:
            passes = share_passes(self._reference, None, prompts, multiply, lambda _: None)
        return {prompt: each.actual for prompt, each in passes.items()}

    def _rows(self, tokens: int) -> Array:
        return np.arange(tokens) if (rows := self._reference.logit_rows(tokens)) is None else rows

    def _perplexity(self, outputs: Mapping[str, Array]) -> LegReport:
        return judge_perplexity(self._prose, all_logits(self._reference, outputs))

    def report(self, stored: LegReport) -> LegReport:
        report, forward, prompts = joined(stored, self._seen), self._seen.comparisons, self._probes.token_ids
        if self._prose:
            report.add(self._perplexity(self._alone({_PROSE: self._prose})[_PROSE]))
        if (run := sum(self._lengths.values())) < self._probes.tokens:
            report.summary.append(
                f"The outputs' distances, of the file and of a sound engine, are measured on {run:,} tokens "
                "from the prompts' openings. `quality` measures the KL on a text."
            )
        if not self._source:
            return report
        first = next((each for each in forward if not each.within_limit), None)
        report.faults = [
            replace(fault, finding=replace(fault.finding, position=first.position))
            if first and fault.finding.tap == first.tap
            else fault
            for fault in file_costs(self._reference.of(self._source), self._file, stored.faults, prompts.values())
        ]
        report.layer_metrics["file.output_error"] = worst_by_layer(
            (each.tap, each.relative_error) for each in forward if role_of(each.tap) == "resid_post"
        )
        label = "The file's forward pass agrees at every step"
        if first:
            label = f"The file's forward pass first differs at {first.tap}"
        report.sum_up_distances(
            "file", "Quantization loss" if first and stored.is_only_rounded else label, "the source"
        )
        if first and self._is_unexplained(self._source, stored, prompts[first.prompt or ""]):
            report.inconclusive(
                f"Why the file's pass differs from the source's at {first.tap}: no finding explains it."
            )
        return report

    def _is_unexplained(self, source: NativeModel, stored: LegReport, token_ids: list[int]) -> bool:
        """Says whether a float file still differs once the source has its weights, and each setting with a warning."""
        weights = self._file.weights.lazy
        if not all(each.warning for each in stored.faults) or any(
            is_quantized(x.stored.type) for x in weights.values()
        ):
            return False
        ops = {tap: op for each in stored.faults for tap, op in each.ops.items()}
        given = replace(source.with_ops(ops), weights=source.weights.changed(weights))
        # With equal steps and the same weights, there is nothing left to differ.
        if given.graph.steps == self._file.graph.steps:
            return False
        passes = compare_passes(self._reference.of(given), self._reference, {"": token_ids}, lambda _: None)[""]
        return not all(each.within_limit for each in passes.comparisons)


def _matrix_shapes(model: NativeModel) -> dict[str, tuple[int, ...]]:
    return {name: weight.shape for name, weight in model.weights.lazy.items() if len(weight.shape) == 2}
