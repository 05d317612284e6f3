"""Sets up the prompts' run for a family that has no built-in steps, and shares out what it shows."""

from collections.abc import Collection
from contextlib import ExitStack

from logitproof.engines.engine import AnyFamilyEngine
from logitproof.engines.probes import Probes
from logitproof.errors import EngineError
from logitproof.model.model import ModelFiles
from logitproof.verify.file.engine_passes import EnginePasses, failure
from logitproof.verify.file.passes import FilePasses
from logitproof.verify.legs import LegReport, Legs, inconclusive, joined
from logitproof.verify.running import RunPlan

_NO_REFERENCE = "The engine's results: this family has no built-in reference, so give its checkpoint as --source."


def plan_without_steps(
    engine: AnyFamilyEngine | None,
    source: ModelFiles | None,
    probes: Probes,
    stored: LegReport,
    allow: Collection[str],
    stack: ExitStack,
) -> RunPlan:
    """Takes transformers as the reference if the source is a checkpoint. Otherwise the engine runs the file alone."""
    checkpoint, notes = source if source and not source.gguf else None, LegReport()
    if engine is None or (file := engine.model.gguf) is None:
        if checkpoint:
            notes.inconclusive("The tensors and settings that a converter changes, because llama.cpp was not run.")
        return RunPlan(None, None, notes)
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
    is_unmasked = file.metadata.get(f"{file.architecture}.attention.causal") is False and not checkpoint
    if engine.model.pooling or is_unmasked or any(name.startswith("enc.") for name in file.tensors):
        notes.skip("What llama.cpp computes: a model with an encoder or pooling is only loaded.", needed=not parent)
        return RunPlan(None, None, notes)
    if not checkpoint:
        return RunPlan(EnginePasses(engine, parent, probes, stored), None, notes)
    from logitproof.verify.engine.references.transformers import TransformersReference

    try:
        return RunPlan(FilePasses(probes), TransformersReference(engine, checkpoint, stored, allow), notes)
    except EngineError as error:
        reason = str(error).replace(str(checkpoint.path), "the source")
        return RunPlan(FilePasses(probes), None, inconclusive(f"The blocks: {reason}"))


def shared_out(legs: Legs, source: ModelFiles | None, allow: Collection[str]) -> Legs:
    """Makes each leg need all that the other does, because nothing here tells a fault of the file from the engine's."""
    both, needed = joined(legs.file, legs.engine), legs.engine.needed + legs.file.needed
    if any(both.failed(each.finding.cause) for each in both.faults if each.finding.cause not in allow):
        needed.append("The engine: the file's own fault would hide one of llama.cpp's.")
    return Legs(both, LegReport(needed=needed, judged=not (source and source.gguf)), legs.ran)
