"""Decides which keys and tensors one round of a repair changes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from logitproof.engines.llamacpp.quantizer import Quantizer
from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile, read_gguf
from logitproof.formats.gguf_writer import PendingTensor
from logitproof.formats.importance import fitted_to, read_importance
from logitproof.graph.taps import layer_of
from logitproof.locations import user_path
from logitproof.model.dialects import as_text_model
from logitproof.model.generic_family import NO_EXTENT
from logitproof.model.loadability import Departure, TensorDeparture, departures
from logitproof.model.subject import GenericSubject, Subject
from logitproof.publish.repair.keys import (
    DECLARED_CAUSES,
    KeyEdits,
    declared_edits,
    described,
    loading_edits,
    setting_edits,
    tested_edits,
)
from logitproof.publish.repair.original import Original, learned_tensors, original_of, prediction_blocks_of
from logitproof.publish.repair.tensors import WRONG_TYPE, TensorEdit, TensorMender, header_after
from logitproof.publish.settings import RepairSettings
from logitproof.results.findings import FileFault
from logitproof.verify.inputs import comparable


@dataclass(frozen=True)
class RoundPlan:
    """One round's changes to `file`, under the names that it has on disk."""

    file: GGUFFile
    keys: KeyEdits
    tensors: dict[str, PendingTensor | None]
    descriptions: list[str]
    is_guess: bool = False
    """It adds a kind of tensor that llama.cpp may not take for this architecture."""


def to_mend(faults: Iterable[FileFault], keep: Collection[str]) -> list[FileFault]:
    """Returns the file's faults. A warning may be the publisher's choice, so only a wrong context length counts."""
    return [
        fault
        for fault in faults
        if fault.finding.blame == "file" and fault.finding.cause not in keep
        if not fault.warning or fault.finding.cause == "context_length"
    ]


def plan_round(
    subject: Subject | GenericSubject,
    found: Sequence[FileFault],
    tried: Collection[str],
    quantizer: Quantizer,
    settings: RepairSettings,
) -> RoundPlan | None:
    """Returns None if the source is not this file's. `tried` holds the causes that earlier rounds worked on."""
    faults, keep = to_mend(found, settings.keep), settings.keep
    file, causes = as_text_model(read_gguf(subject.model.path)), {each.finding.cause for each in faults}
    # A file may rightly leave out the embedding's padding, but not the positions that its context lost.
    is_cut = isinstance(subject, Subject) and "context_length" not in causes
    source = comparable(subject)[0].source if is_cut else subject.source
    assert source
    original, imatrix = original_of(source, file), settings.imatrix and user_path(settings.imatrix)
    guessed: list[str] = []
    if not original.is_complete and subject.model.extent != NO_EXTENT:
        tensors, guessed = learned_tensors(source, subject.model, faults)
        original = replace(original, tensors=tensors)
    importance = fitted_to(file, read_importance(imatrix), imatrix) if imatrix else {}
    mender = TensorMender(file, original, quantizer, importance)
    if original.is_complete and not _is_same_model(file, original, mender.absent_or_misshapen(), source.extent.layers):
        return None
    obstacles = _obstacles(subject, tried) if "metadata" in causes else []

    by_tensor: dict[str, list[str]] = defaultdict(list, {name: ["tensor_missing"] for name in guessed})
    for fault in faults:
        for name in fault.tensors:
            by_tensor[name].append(fault.finding.cause)
    of_settings = original.is_complete and any(not x.tensors and x.finding.cause not in DECLARED_CAUSES for x in faults)
    if of_settings or (original.is_complete and "context_length" in causes):
        by_tensor |= {name: [] for name in mender.absent_or_misshapen() if name not in original.tables}
    by_tensor |= {each.name: [WRONG_TYPE] for each in obstacles if isinstance(each, TensorDeparture)}
    kept = {name for fault in found if fault.finding.cause in keep for name in fault.tensors}
    # Only a complete original shows that a tensor is one too many.
    mendable = {name for name in by_tensor if original.is_complete or name in original.tensors} - kept
    by_tensor = {name: own for name, own in by_tensor.items() if name in mendable}
    tensor_edits = list(mender.edits(by_tensor, with_tables=of_settings and "rope_scaling" not in keep))

    keys = loading_edits(file, original, obstacles) if "metadata" in causes else {}
    keys |= declared_edits(file, original, causes, tried, keep) | tested_edits(file, faults)
    if of_settings:
        # Where nothing tells why llama.cpp still refuses the file, it gets every setting as our converter writes it.
        takes_all = "metadata" in causes and "metadata" in tried and not (obstacles or keep)
        repaired = header_after(file.edited(keys), tensor_edits)
        keys |= setting_edits(file, original, repaired, keep, takes_all=takes_all)
    return replace(_on_disk(file, keys, tensor_edits), is_guess=bool(guessed))


def _obstacles(subject: Subject | GenericSubject, tried: Collection[str]) -> list[Departure]:
    """Returns what may keep llama.cpp from loading the file. The doubtful ones wait while there are certain ones."""
    if subject.model.extent == NO_EXTENT:
        return []
    found = departures(subject.model, subject.source.gguf if subject.source else None)
    fatal = [each for each in found if each.is_fatal]
    return fatal if fatal and "metadata" not in tried else found


def _is_same_model(file: GGUFFile, original: Original, absent: Collection[str], layers: int) -> bool:
    """A file that contradicts itself was never compared with its source, and must not be turned into it."""
    ours, theirs = ({layer_of(name) for name in names} - {None} for names in (file.tensors, original.tensors))
    architecture = original.fields.get(ARCHITECTURE, file.fields[ARCHITECTURE]).value
    # Either side may lack the blocks that predict further tokens.
    has_its_blocks = set(range(layers)) <= ours and (ours <= theirs or len(ours) == layers + prediction_blocks_of(file))
    return architecture == file.architecture and has_its_blocks and 2 * len(absent) < len(original.tensors)


def _on_disk(model: GGUFFile, keys: KeyEdits, tensor_edits: Sequence[TensorEdit]) -> RoundPlan:
    """Takes edits under llama.cpp's names. A file in Ollama's dialect has others, and keeps them."""
    file, stored = read_gguf(model.paths[0]), model.tensors | model.media_tensors
    ours, theirs = (f"{each.architecture}." for each in (model, file))
    keys = {theirs + key.removeprefix(ours) if key.startswith(ours) else key: value for key, value in keys.items()}
    keys = {key: value for key, value in keys.items() if value != file.fields.get(key)}
    descriptions = described(file, keys) + [each.description for each in tensor_edits]
    tensors: dict[str, PendingTensor | None] = {}
    if interleaved := [each for each in file.tensors.values() if each.converted_from]:
        tensors |= {each.name: PendingTensor.copy_of(each.name, each) for each in interleaved}
        old, new = interleaved[0].converted_from, interleaved[0].type
        descriptions.append(f"Stored {len(interleaved)} tensors of {old} as {new}, with the same values.")
    for edit in tensor_edits:
        name = stored[edit.name].name if edit.name in stored else edit.name
        tensors[name] = edit.tensor and replace(edit.tensor, name=name)
    return RoundPlan(file, keys, tensors, descriptions)
