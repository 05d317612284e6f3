"""The file leg of `verify` for a native family: a GGUF against its source."""

from dataclasses import replace

import numpy as np

from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import Probes
from logitproof.formats.stored import Array
from logitproof.graph.taps import role_of
from logitproof.model.model import Model
from logitproof.progress import Advance
from logitproof.results.comparison import Comparison
from logitproof.results.findings import Differences
from logitproof.results.logits import LogitDistance, logit_distance, logit_metrics
from logitproof.results.result import Coverage, Result, worst_by_layer
from logitproof.verify.file.alone import chat_faults, unread_key_warnings
from logitproof.verify.file.blame import blamed
from logitproof.verify.file.costs import file_costs
from logitproof.verify.file.declared import compare_declared
from logitproof.verify.file.forward import compare_forward
from logitproof.verify.file.steps import compare_specs
from logitproof.verify.file.tokenizer.comparison import compare_tokenizers
from logitproof.verify.file.weights.pairing import compare_weights
from logitproof.verify.file.weights.parent import compare_media_tensors


class FileLeg:
    def __init__(self, source: Model, file: Model, result: Result) -> None:
        self._source, self._file, self._result = source, file, result
        self._differences = Differences()
        self._prompts: list[list[int]] = []
        self._forward: list[Comparison] = []
        self._distances: list[LogitDistance] = []

    def compare_stored(self, probes: Probes) -> Differences:
        """Everything that decides the verdict. The forward passes only place and price a difference."""
        source, file, differences = self._source, self._file, self._differences
        differences.faults += [blamed(fault, source, file, probes.longest) for fault in compare_specs(source, file)]
        differences.add(compare_declared(source, file))
        differences.add(weights := compare_weights(source, file))
        self._result.take_weights(weights.comparisons)
        if source.gguf:
            media = compare_media_tensors(source, file)
            # The text model's reference cannot price them.
            differences.add(replace(media, faults=[replace(each, weights=()) for each in media.faults]))
        else:
            differences.add(unread_key_warnings(source))
            if source.multimodal or (file.gguf and file.gguf.media_tensors):
                differences.skip("The image encoder: only the text model is compared.")
        differences.add(compare_tokenizers(source, file, probes))
        differences.add(chat_faults(file, source, differences))
        return differences

    def run(self, prompt: str, token_ids: list[int], advance: Advance) -> Array:
        """Runs both through the reference, and returns the file's logits."""
        backends = NumpyBackend(self._source), NumpyBackend(self._file)
        comparisons, expected, actual = compare_forward(*backends, prompt, token_ids, advance, every_tap=False)
        self._forward += comparisons
        self._prompts.append(token_ids)
        self._distances.append(distance := logit_distance(expected, actual))
        self._result.add_curve("file.kl", prompt, np.arange(len(token_ids)), distance.kl)
        return actual

    def finish(self) -> Coverage:
        result, differences = self._result, self._differences
        first = next((comparison for comparison in self._forward if not comparison.within_limit), None)
        differences.faults = [
            replace(fault, finding=replace(fault.finding, position=first.position))
            if first and fault.finding.tap == first.tap
            else fault
            for fault in file_costs(self._source, self._file, differences.faults, self._prompts)
        ]
        result.take(differences)
        result.comparisons += self._forward
        result.metrics |= logit_metrics("file", self._distances)
        result.layer_metrics["file.output_error"] = worst_by_layer(
            (each.tap, each.relative_error) for each in self._forward if role_of(each.tap) == "resid_post"
        )
        place = f"first differ at {first.tap}" if first else "agree at every tap"
        result.summary.append(f"Source and file {place}: {result.describe_logits('file')}.")
        return "pass" if differences.complete else "inconclusive"
