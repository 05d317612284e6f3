"""Runs the prompts for a family with no native reference, which only llama.cpp can do.

Nothing then tells a fault of the file from one of llama.cpp, so all that the prompts show joins the file's report.
"""

from collections.abc import Collection
from contextlib import closing, nullcontext, suppress
from dataclasses import replace

import numpy as np

from logitproof.engines.llamacpp.runner import Runner
from logitproof.engines.probes import Probes
from logitproof.engines.registry import BackendSettings
from logitproof.errors import EngineError, LoadError
from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile
from logitproof.model.model import ModelFiles
from logitproof.progress import progress_bar
from logitproof.results.findings import finding
from logitproof.results.logits import logit_distance
from logitproof.verify.engine.block_outputs import BlockOutputs
from logitproof.verify.file.alone import refusal
from logitproof.verify.file.perplexity import judge_perplexity, prose_ids
from logitproof.verify.legs import NO_ENGINE, LegReport, Legs, joined, undecided
from logitproof.verify.tolerances import forward_profile

_NO_SECOND_OPINION = "The engine's results: this family has no built-in reference, so give its checkpoint as --source."


def run_without_reference(
    file: ModelFiles,
    source: ModelFiles | None,
    backend: BackendSettings,
    probes: Probes,
    stored: LegReport,
    allow: Collection[str] = (),
) -> Legs:
    """`stored` is the file leg's report so far, and `allow` names the accepted causes."""
    report, ran = joined(stored), None
    parent, checkpoint = (source, None) if source and source.gguf else (None, source)
    if backend.name != "llamacpp" or file.gguf is None:
        if checkpoint:
            report.skip("The tensors and settings that a converter changes: that takes llama.cpp.", needed=True)
        note = "The engine: without a built-in reference, only llama.cpp can be judged."
        return Legs(report, NO_ENGINE if backend.name == "none" else undecided(note))
    if not checkpoint:
        report.skip(_NO_SECOND_OPINION)
    if not probes.token_ids:
        return Legs(report, LegReport(needed=["The engine: no prompt could be run on this model."], judged=not parent))
    options = backend.cache_type, backend.flash_attention, backend.build()
    with (
        closing(Runner(file, *options)) as runner,
        closing(Runner(parent, *options)) if parent else nullcontext() as parent_runner,
    ):
        try:
            runner.start()
            if file.pooling or _has_encoder(file.gguf, bool(checkpoint)):
                report.skip("What llama.cpp computes: a model with an encoder or pooling is only loaded.", not parent)
            elif (ran := probes) and checkpoint:
                report = BlockOutputs(file, checkpoint, probes, report, allow).judge(runner)
            else:
                report = joined(report, _compare_logits(file, runner, parent_runner, probes, report))
        except EngineError as error:
            if (is_unknown := "unknown model architecture" in str(error)) and not parent:
                raise file.gguf.unsupported(f"unsupported architecture: {error}") from error
            runner.close()
            report.skip(f"What llama.cpp computes: {error}", needed=not parent)
            if not (is_unknown or report.failed()):
                report.add(_blame(error, file, parent_runner, probes))
    needed = list(report.needed) if checkpoint else [_NO_SECOND_OPINION, *report.needed]
    if any(report.failed(each.finding.cause) for each in report.faults if each.finding.cause not in allow):
        needed.append("The engine: the file's own fault would hide one of llama.cpp's.")
    return Legs(report, LegReport(needed=needed, judged=not parent), ran)


def _has_encoder(file: GGUFFile, has_checkpoint: bool) -> bool:
    # A checkpoint can show that the mask was lost. Without one, such a file is taken for an encoder like BERT.
    is_unmasked = file.metadata.get(f"{file.metadata[ARCHITECTURE]}.attention.causal") is False
    return any(name.startswith("enc.") for name in file.tensors) or (is_unmasked and not has_checkpoint)


def _blame(error: EngineError, file: ModelFiles, parent: Runner | None, probes: Probes) -> LegReport:
    report = LegReport()
    found = refusal(error, file) if isinstance(error, LoadError) else finding("engine", "unknown", str(error))
    try:
        if parent:
            parent.close()
            parent.logits(next(iter(probes.token_ids.values())))
        report.fail(found)
    except EngineError:
        remedy = "Verify the source. It may also need a newer llama.cpp than the one installed here."
        report.warn(replace(found, detail=f"{found.detail} It fails on the source too.", remedy=remedy))
    return report


def _compare_logits(
    file: ModelFiles, runner: Runner, parent: Runner | None, probes: Probes, stored: LegReport
) -> LegReport:
    """With a parent, the same engine runs both files, which measures what the quantization lost."""
    report = LegReport()
    with progress_bar("Running prompts", probes.tokens) as advance:
        for prompt, token_ids in probes.token_ids.items():
            if not np.isfinite(logits := runner.logits(token_ids)).all():
                if not stored.failed():
                    detail = f"On {prompt!r}, llama.cpp's logits are not finite, though the weights are."
                    report.fail(finding("engine", "nonfinite", detail, "logits"))
                return report
            # A parent that llama.cpp refuses is no fault of the file.
            with suppress(EngineError):
                if parent and (expected := parent.logits(token_ids)).shape == logits.shape:
                    report.add_distance("file", prompt, logit_distance(expected, logits))
            advance(len(token_ids))
    if parent is None and (prose := prose_ids(file, probes.room)):
        return judge_perplexity(prose, runner.logits(prose))
    label = "Quantization loss" if stored.is_only_rounded else "The file's logits"
    report.sum_up_distances("file", f"{label} in llama.cpp", "the source")
    types = [(each.difference.expected.type, each.difference.actual.type) for each in stored.comparisons]
    is_same = not (stored.failed() or stored.metrics.get("file.max_weight_error") or any(a != b for a, b in types))
    if is_same and report.metrics.get("file.max_logprob_error", 0) > forward_profile().logprob_limit:
        report.skip("Why the file computes other logits than its source, though every tensor is the same.", True)
    return report
