"""Runs a file in the engine alone, which is all that can be done with neither built-in steps nor a checkpoint."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from logitproof.engines.engine import NEEDS_TARGET_MODEL, AnyFamilyEngine
from logitproof.engines.probes import Probes
from logitproof.errors import EngineError, LoadError
from logitproof.formats.stored import Array
from logitproof.progress import Advance
from logitproof.results.findings import finding
from logitproof.results.logits import logit_distance
from logitproof.verify.file.alone import refusal
from logitproof.verify.file.passes import FilePasses
from logitproof.verify.file.perplexity import judge_perplexity, prose_ids
from logitproof.verify.legs import LegReport, PromptOutputs, joined
from logitproof.verify.tolerances import forward_profile


class EnginePasses(FilePasses):
    """With a `parent`, the same engine runs the GGUF that the file was made from, which measures what was lost."""

    def __init__(
        self, engine: AnyFamilyEngine, parent: AnyFamilyEngine | None, probes: Probes, stored: LegReport
    ) -> None:
        super().__init__(probes)
        self._engine, self._parent, self._stored, self._has_ended = engine, parent, stored, False
        self.tokens = probes.tokens

    def run(self, prompts: Mapping[str, list[int]], advance: Advance) -> dict[str, PromptOutputs]:
        for prompt, token_ids in prompts.items():
            if (logits := self._finite_logits(prompt, token_ids)) is not None and self._parent:
                # A parent that llama.cpp refuses is no fault of the file.
                with suppress(EngineError):
                    if (expected := self._parent.logits(token_ids)).shape == logits.shape:
                        self._seen.add_distance("file", prompt, logit_distance(expected, logits))
            advance(len(token_ids) * len(self._engine.model.extent.stages))
        return {}

    def report(self, stored: LegReport) -> LegReport:
        prose = [] if self._parent else prose_ids(self._engine.model, self._probes.room)
        if prose and (logits := self._finite_logits("plain prose", prose)) is not None:
            self._seen.add(judge_perplexity(prose, logits))
        report = joined(stored, self._seen)
        if self._has_ended:
            return report
        label = "Quantization loss" if stored.is_only_rounded else "The file's logits"
        report.sum_up_distances("file", f"{label} in llama.cpp", "the source")
        is_retyped = any(each.difference.expected.type != each.difference.actual.type for each in stored.comparisons)
        is_same = not (stored.failed() or stored.metrics.get("file.max_weight_error") or is_retyped)
        if is_same and report.metrics.get("file.max_logprob_error", 0) > forward_profile().logprob_limit:
            report.inconclusive("Why the file computes other logits than its source, though every tensor is the same.")
        return report

    def _finite_logits(self, prompt: str, token_ids: list[int]) -> Array | None:
        """Returns None from the first crash, or the first logits that are not finite, on."""
        if self._has_ended:
            return None
        try:
            if np.isfinite(logits := self._engine.logits(token_ids)).all():
                return logits
            if not self._stored.failed():
                detail = f"On {prompt!r}, llama.cpp's logits are not finite, though the weights are."
                self._seen.fail(finding("engine", "nonfinite", detail, "logits"))
        except EngineError as error:
            self._seen.add(failure(error, self._engine, self._parent, token_ids, self._stored))
        self._has_ended = True
        return None


def failure(
    error: EngineError, engine: AnyFamilyEngine, parent: AnyFamilyEngine | None, token_ids: list[int], stored: LegReport
) -> LegReport:
    """Reports that the engine refused the file or crashed on it. That is a warning if it fails on the parent too."""
    report = LegReport()
    report.skip(f"What llama.cpp computes: {error}", needed=not parent)
    if stored.failed() or "unknown model architecture" in str(error) or NEEDS_TARGET_MODEL in str(error):
        return report
    engine.close()
    found = refusal(error, engine.model) if isinstance(error, LoadError) else finding("engine", "unknown", str(error))
    try:
        if parent:
            parent.close()
            parent.logits(token_ids)
        report.fail(found)
    except EngineError:
        remedy = "Verify the source. It may also need a newer llama.cpp than the one installed here."
        report.warn(replace(found, detail=f"{found.detail} It fails on the source too.", remedy=remedy))
    return report
