"""The file leg of `verify`: a GGUF against its source checkpoint."""

from collections import Counter
from dataclasses import replace

import numpy as np

from logitproof.backends.numpy_backend import NumpyBackend
from logitproof.checks.probes import Probes
from logitproof.checks.result import Result, Verdict, verdict_of, worst_by_layer
from logitproof.checks.tokenizer_leg import compare_tokenizers
from logitproof.compare.all_weights import compare_weights
from logitproof.compare.comparison import Comparison
from logitproof.compare.costs import file_costs
from logitproof.compare.findings import FileFault
from logitproof.compare.forward import compare_forward
from logitproof.compare.logits import LogitDistance, logit_distance, logit_metrics
from logitproof.compare.specs import compare_specs
from logitproof.formats.stored import Array
from logitproof.model.model import Model
from logitproof.model.taps import role_of
from logitproof.progress import Advance

# With fewer positions, the probes would hardly reach RoPE and the mask.
_LEAST_CONTEXT = 16


class FileLeg:
    def __init__(self, source: Model, file: Model, result: Result) -> None:
        self._source, self._file, self._result = source, file, result
        self._faults: list[FileFault] = []
        self._prompts: list[list[int]] = []
        self._complete = True
        self._forward: list[Comparison] = []
        self._distances: list[LogitDistance] = []

    def compare_stored(self, probes: Probes) -> None:
        """Everything that decides the verdict. The forward passes only place and price a difference."""
        self._compare_specs()
        self._compare_weights()
        self._faults += compare_tokenizers(self._source, self._file, probes, self._result, self._skip)

    def run(self, prompt: str, token_ids: list[int], advance: Advance) -> Array:
        """Runs both through the reference, and returns the file's logits."""
        backends = NumpyBackend(self._source), NumpyBackend(self._file)
        comparisons, expected, actual = compare_forward(*backends, prompt, token_ids, advance, every_tap=False)
        self._forward += comparisons
        self._prompts.append(token_ids)
        self._distances.append(distance := logit_distance(expected, actual))
        self._result.add_curve("file.kl", prompt, np.arange(len(token_ids)), distance.kl)
        return actual

    def finish(self) -> Verdict:
        result = self._result
        first = next((comparison for comparison in self._forward if not comparison.within_limit), None)
        findings = file_costs(self._source, self._file, self._faults, self._prompts)
        result.findings += [
            replace(found, position=first.position) if first and found.tap == first.tap else found for found in findings
        ]
        result.comparisons += self._forward
        result.metrics |= logit_metrics("file", self._distances)
        result.layer_metrics["file.output_error"] = worst_by_layer(
            (each.tap, each.relative_error) for each in self._forward if role_of(each.tap) == "resid_post"
        )
        place = f"first differ at {first.tap}" if first else "agree at every tap"
        result.summary.append(f"Source and file {place}: {result.describe_logits('file')}.")
        return verdict_of(findings, self._complete)

    def _skip(self, what: str, needed: bool = False) -> None:
        self._result.not_checked.append(what)
        self._complete &= not needed

    def _compare_specs(self) -> None:
        self._faults += compare_specs(self._source, self._file)
        for key in self._source.unread_keys:
            self._skip(f"The key {key!r} of config.json, which transformers does not compute with.")
        if self._source.multimodal:
            self._skip("The source's image encoder, which is no part of this file.")
        wanted, found = self._source.spec.context_length, self._file.spec.context_length
        if found < wanted:
            self._skip(f"Positions from {found} on: the source's context is {wanted}.", needed=found < _LEAST_CONTEXT)
        elif found > wanted:
            self._result.summary.append(f"The context length is {found} in the file and {wanted} in the source.")

    def _compare_weights(self) -> None:
        report = compare_weights(self._source, self._file)
        self._faults += report.faults
        result, comparisons = self._result, report.comparisons
        result.comparisons += comparisons
        result.metrics |= {
            "file.tensors": len(comparisons),
            "file.tensors_differing": sum(not each.within_limit for each in comparisons),
            "file.max_weight_error": max(each.relative_error for each in comparisons),
        }
        result.layer_metrics["file.weight_error"] = worst_by_layer(
            (each.tap, each.relative_error) for each in comparisons
        )
        types = Counter(each.difference.actual.type for each in comparisons)
        listed = ", ".join(f"{count} {name}" for name, count in types.most_common())
        matching = sum(each.within_limit for each in comparisons)
        result.summary.append(f"{matching} of {len(comparisons)} tensors ({listed}) match the source within rounding.")
        for doubt in report.doubts:
            self._skip(doubt, needed=True)
