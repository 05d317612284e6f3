"""Chooses the keys that mend a file's causes, and leaves all others as the publisher set them."""

import re
import reprlib
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

from gguf import GGUFValue

from logitproof.errors import InputError, NoReferenceError
from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.gguf_writer import Plain, typed
from logitproof.model.generic_family import without_extent
from logitproof.model.loadability import Departure, KeyDeparture, TensorDeparture, departures
from logitproof.model.model import model_from_gguf
from logitproof.model.vocabulary import NAME, read_vocabulary
from logitproof.publish.repair.original import Original
from logitproof.results.findings import FileFault
from logitproof.verify.file.blame import fewest_changes
from logitproof.verify.file.parent_keys import compare_keys
from logitproof.verify.file.steps import compare_steps, require_same_shape

KeyEdits = dict[str, GGUFValue | None]
"""None removes its key."""

_VOCABULARY = r"tokenizer\.ggml\.(tokens|token_type|scores|merges|unknown_token_id)"
_OF_THE_VOCABULARY = r"tokenizer\.ggml\..*"
_TEMPLATES = r"tokenizer\.chat_template.*"
_KEYS_OF_CAUSE = {
    "pretokenizer": r"tokenizer\.ggml\.(pre|add_space_prefix)",
    "normalization": r"tokenizer\.ggml\.normalizer\..*",
    "vocabulary": _VOCABULARY,
    "special_token": _VOCABULARY,
    "bos": r"tokenizer\.ggml\.(add_(bos|eos|sep)_token|bos_token_id)",
    "eos": r"tokenizer\.ggml\.(add_eos_token|eo[stm]_token_id)",
    "chat_template": _TEMPLATES,
    "pooling": r"[^.]+\.pooling_type",
    "context_length": r"[^.]+\.context_length",
}
DECLARED_CAUSES = frozenset(_KEYS_OF_CAUSE)
_OF_THE_TOKENIZER = ("pretokenizer", "normalization", "vocabulary", "special_token", "bos", "eos", "chat_template")
# Without these, llama.cpp would have no tokenizer at all.
_NEVER_REMOVED = re.compile(r"general\..*|tokenizer\.ggml\.(model|tokens|token_type|token_type_count)")


def declared_edits(
    file: GGUFFile, original: Original, causes: Collection[str], tried: Collection[str], keep: Collection[str]
) -> KeyEdits:
    """Mends the tokenizer, the pooling and the context length, but for the keys of the causes in `keep`.

    A cause that its own keys did not mend in an earlier round, which `tried` holds, gets more of the source's keys.
    """
    by_cause = {each: _differing(file, original, _KEYS_OF_CAUSE[each]) for each in causes if each in _KEYS_OF_CAUSE}
    # Templates that only the file has are removed only if the source's own ones do not mend it.
    if any(by_cause.get("chat_template", {}).values()):
        by_cause["chat_template"] = {key: value for key, value in by_cause["chat_template"].items() if value}
    edits = {key: value for own in by_cause.values() for key, value in own.items()}
    stubborn = [each for each, own in by_cause.items() if each in _OF_THE_TOKENIZER and (each in tried or not own)]
    # A template that writes BOS gives a chat two.
    if "bos" in stubborn and "chat_template" not in keep and (templates := _differing(file, original, _TEMPLATES)):
        edits |= templates
    elif set(stubborn) - {"chat_template"}:
        edits |= _differing(file, original, _OF_THE_VOCABULARY)
    # By a file's name, llama.cpp decides whether special tokens swallow white space.
    if "special_token" in stubborn:
        edits |= _differing(file, original, re.escape(NAME))
    kept = [_KEYS_OF_CAUSE[each] for each in keep if each in _KEYS_OF_CAUSE]
    return {key: value for key, value in edits.items() if not any(re.fullmatch(each, key) for each in kept)}


def tested_edits(file: GGUFFile, faults: Iterable[FileFault]) -> KeyEdits:
    """Returns the keys that `verify` has tried on llama.cpp. Each keeps the type that it has in the file."""
    edits: KeyEdits = {}
    for key, value in (item for fault in faults for item in fault.keys.items()):
        new, old = None if value is None else typed(cast(Plain, value)), file.fields.get(key)
        is_alike = new and old and type(new.value) is type(old.value) is not list
        edits[key] = replace(old, value=new.value) if new and old and is_alike else new
    return edits


def loading_edits(file: GGUFFile, original: Original, obstacles: Sequence[Departure]) -> KeyEdits:
    """Mends the keys that keep the file from being loaded, as far as their types or their absence show it."""
    edits: KeyEdits = {}
    for key, wanted in original.fields.items():
        found = file.fields.get(key)
        # `setting_edits` leaves these keys alone.
        if key.startswith("tokenizer.") or key.endswith((".context_length", ".pooling_type")):
            is_lost = found is None and key.endswith(".context_length")
            if is_lost or (found and (found.type, found.sub_type) != (wanted.type, wanted.sub_type)):
                edits[key] = wanted
    edits |= {each.name: each.value for each in obstacles if isinstance(each, KeyDeparture)}
    try:
        read_vocabulary(file.edited(edits))
    except InputError:
        edits |= _differing(file, original, _VOCABULARY)
    return edits


def setting_edits(
    file: GGUFFile, original: Original, repaired: GGUFFile, keep: Collection[str], *, takes_all: bool
) -> KeyEdits:
    """Returns the fewest changes under the architecture's name with which the file computes what the original does.

    `repaired` is the file's header with all other changes, where only the tensors' names and shapes are new. The
    differences of the causes in `keep` stay.
    """
    architecture = re.escape(file.architecture)
    edits = _differing(file, original, rf"({architecture}|xielu|diffusion)\.(?!context_length|pooling_type).*")
    best = repaired.edited(edits)
    if takes_all or (unavoidable := _shortcomings(best, best, original)) is None:
        return edits
    tolerated = {*unavoidable, *keep}

    def suffice(fewer: KeyEdits) -> bool:
        left = _shortcomings(repaired.edited(fewer), best, original)
        return left is not None and left <= tolerated

    return fewest_changes(edits, suffice)


def described(file: GGUFFile, edits: KeyEdits) -> list[str]:
    def shown(value: GGUFValue) -> str:
        return f"{value.value:.7g}" if isinstance(value.value, float) else reprlib.repr(value.value)

    lines = []
    for key, value in edits.items():
        old = file.fields.get(key)
        if value is None:
            lines.append(f"Removed {key}, which was {old and shown(old)}.")
        elif old and (old.value == value.value or (isinstance(old.value, float) and typed(old.value) == value)):
            lines.append(f"Stored {key} as {(value.sub_type or value.type).name.lower()}, with the same value.")
        elif old and (shown(old) == shown(value) or "..." in shown(value)):
            lines.append(f"Took {key} from the source.")
        else:
            lines.append(f"Set {key} to {shown(value)}; it was {shown(old) if old else 'absent'}.")
    return lines


def _differing(file: GGUFFile, original: Original, pattern: str) -> KeyEdits:
    wanted = original.fields
    keys = [key for key in {**file.fields, **wanted} if re.fullmatch(pattern, key)]
    return {
        key: wanted.get(key)
        for key in keys
        if _plain(wanted.get(key)) != _plain(file.fields.get(key))
        and (key in wanted or not _NEVER_REMOVED.fullmatch(key))
    }


def _plain(field: GGUFValue | None) -> object:
    return field and (field.type, field.sub_type, field.value)


def _shortcomings(file: GGUFFile, best: GGUFFile, original: Original) -> set[str] | None:
    """Returns the causes by which a header differs from the best one, and the keys for which it may not load.

    It returns None for a header that contradicts itself, or that describes other steps.
    """
    try:
        wanted = model_from_gguf(best)
    except NoReferenceError:
        model = without_extent(file)
        faults = [each for each in compare_keys(replace(file, fields=original.fields), file).faults if not each.warning]
    except InputError:
        return None
    else:
        try:
            require_same_shape(wanted, model := model_from_gguf(file))
        except InputError:
            return None
        faults = compare_steps(wanted, model)
    with suppress(InputError):
        found = departures(model, best)
        return {each.finding.cause for each in faults} | {x.name for x in found if not isinstance(x, TensorDeparture)}
    return None
