"""Runs the prompts through the file, and through its source, to show where they first differ and what that costs."""

import shutil
from collections.abc import Mapping
from dataclasses import replace

from logitproof.engines.executor import batches
from logitproof.engines.feeds import logit_rows
from logitproof.engines.probes import Probes
from logitproof.engines.reference import Reference
from logitproof.formats.stored import Array
from logitproof.formats.tensor_types import is_quantized
from logitproof.graph.taps import role_of
from logitproof.locations import cache_folder
from logitproof.model.model import NativeModel
from logitproof.progress import Advance
from logitproof.results.result import worst_by_layer
from logitproof.verify.file.costs import file_costs
from logitproof.verify.file.forward import compare_passes, outputs_together
from logitproof.verify.file.perplexity import judge_perplexity, prose_ids
from logitproof.verify.legs import LegReport, joined

_MOST_TOKENS_TOGETHER, _MOST_LOGITS_TOGETHER = 1024, 2**27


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

    def run(self, prompts: Mapping[str, list[int]], advance: Advance) -> dict[str, dict[str, Array]]:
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
        self.tokens = probes.tokens if source else 0
        # A model that stays in memory takes its prompts one by one.
        if file.weights.is_large:
            # The engine's taps of a group wait on disk, and take at most half of the free space.
            recordable = shutil.disk_usage(cache_folder()).free // (2 * 4 * sum(graph.widths.values()))
            self._tokens_together = min(_MOST_TOKENS_TOGETHER, _MOST_LOGITS_TOGETHER // graph.vocab_size, recordable)

    def run(self, prompts: Mapping[str, list[int]], advance: Advance) -> dict[str, dict[str, Array]]:
        if self._source:
            compared = compare_passes(self._reference.of(self._source), self._reference, prompts, advance)
            for prompt, passes in compared.items():
                self._seen.comparisons += passes.comparisons
                rows = logit_rows(len(prompts[prompt]), self._file.extent.vocab_size)
                self._seen.add_outputs("file", prompt, passes.expected, passes.actual, rows)
            return {prompt: passes.actual for prompt, passes in compared.items()}
        if (prose := next((prompt for prompt, ids in prompts.items() if ids == self._prose), None)) is None:
            return {}
        outputs = outputs_together(self._reference, prompts)
        self._seen, self._prose = judge_perplexity(self._prose, outputs[prose]["logits"]), []
        return outputs

    def report(self, stored: LegReport) -> LegReport:
        report, forward, prompts = joined(stored, self._seen), self._seen.comparisons, self._probes.token_ids
        if self._prose:
            report.add(judge_perplexity(self._prose, self._reference.logits(self._prose)))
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
