"""Sets up the prompts' run for a family that has no built-in steps, and shares out what it shows."""

from collections.abc import Collection
from contextlib import ExitStack

from logitproof.engines.engine import AnyFamilyEngine, ValueEngine
from logitproof.engines.probes import Probes
from logitproof.errors import EngineError
from logitproof.model.model import ModelFiles
from logitproof.results.findings import merged_by_cause
from logitproof.verify.engine.text_handling import compare_text_handling, other_file
from logitproof.verify.file.engine_passes import EnginePasses, failure
from logitproof.verify.file.passes import FilePasses
from logitproof.verify.legs import LegReport, Legs, inconclusive, joined
from logitproof.verify.running import RunPlan

_NO_REFERENCE = "The engine's results: this family has no built-in reference, so give its checkpoint as --source."


def plan_without_steps(
    engine: ValueEngine | None,
    source: ModelFiles | None,
    probes: Probes,
    stored: LegReport,
    allow: Collection[str],
    stack: ExitStack,
) -> RunPlan:
    """Takes transformers as the reference if there is a checkpoint. Otherwise the engine runs the file alone."""
    checkpoint, notes = source if source and not source.gguf else None, LegReport()
    if engine is None:
        if checkpoint:
            notes.inconclusive("The tensors and settings that a converter changes, because llama.cpp was not run.")
        return RunPlan(None, None, notes)
    if wrong_model := other_file(engine):
        return RunPlan(None, None, wrong_model)
    if engine.lacks:
        return RunPlan(None, None, compare_text_handling(engine, checkpoint, probes, stored))
    if not isinstance(engine, AnyFamilyEngine):
        return _plan_with_transformers(engine, checkpoint or engine.model, probes, stored, allow)
    file = engine.model.header
    parent = stack.enter_context(engine.on(source)) if source and source.gguf else None
    if not checkpoint:
        notes.skip(_NO_REFERENCE, needed=not parent)
    if not probes.token_ids:
        # A file that takes no prompts, such as a projector, can still be compared whole with its parent.
        if not parent:
            notes.inconclusive("The engine: no prompt could be run on this model.")
        return RunPlan(None, None, notes)
    try:
        engine.start()
    except EngineError as error:
        if "unknown model architecture" in str(error) and not parent:
            raise file.unsupported(f"unsupported architecture: {error}") from error
        first_prompt = next(iter(probes.token_ids.values()))
        return RunPlan(None, None, joined(notes, failure(error, engine, parent, first_prompt, stored)))
    # A checkpoint can show that the mask was lost. Without one, such a file is taken for an encoder like BERT.
    is_encoder = engine.model.pooling or file.metadata.get(f"{file.architecture}.attention.causal") is False
    if (is_encoder and not checkpoint) or any(name.startswith("enc.") for name in file.tensors):
        notes.skip("What llama.cpp computes: this model with an encoder or pooling was only loaded.", needed=not parent)
        return RunPlan(None, None, notes)
    if not checkpoint:
        return RunPlan(EnginePasses(engine, parent, probes, stored), None, notes)
    return _plan_with_transformers(engine, checkpoint, probes, stored, allow)


def _plan_with_transformers(
    engine: ValueEngine, checkpoint: ModelFiles, probes: Probes, stored: LegReport, allow: Collection[str]
) -> RunPlan:
    from logitproof.verify.with_transformers import open_reference

    try:
        passes, reference = open_reference(engine, checkpoint, probes, allow)
    except EngineError as error:
        reason = str(error).replace(str(checkpoint.path), "the source")
        return RunPlan(FilePasses(probes), None, inconclusive(f"The blocks: {reason}"))
    source = None if checkpoint is engine.model else checkpoint
    return RunPlan(passes, reference, compare_text_handling(engine, source, probes, stored))


def shared_out(legs: Legs, source: ModelFiles | None) -> Legs:
    """Makes each leg need all that the other does, because only the engine's run confirms the learned map."""
    both, needed = joined(legs.file, legs.engine), legs.engine.needed + legs.file.needed
    # The map can absorb a mistake in some kinds of tensor and not in others, and it is still one mistake.
    absorbed = {each.finding.cause for each in legs.engine.faults if each.mended}
    same = [each for each in both.faults if each.finding.cause in absorbed]
    both.faults = [*(each for each in both.faults if each.finding.cause not in absorbed), *merged_by_cause(same)]
    return Legs(both, LegReport(needed=needed, judged=not (source and source.gguf)), legs.ran)


def file_alone(both: LegReport, stored: LegReport) -> LegReport:
    """Takes out of a report from `shared_out` what it says of llama.cpp, when another engine is being judged.

    `stored` is the same file's report with no engine.
    """
    return LegReport(
        faults=[each for each in both.faults if each.finding.blame == "file"],
        summary=[*stored.summary, "The file was run in llama.cpp, to confirm what its converter changed."],
        not_checked=list(dict.fromkeys(stored.not_checked + both.needed)),
        needed=list(both.needed),
        comparisons=[each for each in both.comparisons if each.kind == "weight"],
        metrics={key: value for key, value in both.metrics.items() if key.startswith("file.")},
        layer_metrics={key: value for key, value in both.layer_metrics.items() if key.startswith("file.")},
    )
