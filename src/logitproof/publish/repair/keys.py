"""Chooses the keys that mend a file's causes, and leaves all others as the publisher set them."""

import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import replace

from gguf import GGUFValue

from logitproof.errors import InputError, NoReferenceError
from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile
from logitproof.model.dialects import as_text_model
from logitproof.model.loadability import load_obstacles
from logitproof.model.model import model_from_gguf
from logitproof.model.vocabulary import NAME
from logitproof.publish.repair.original import Original
from logitproof.verify.file.parent_keys import compare_keys

KeyEdits = dict[str, GGUFValue | None]
"""None removes its key."""

_VOCABULARY = r"tokenizer\.ggml\.(tokens|token_type|scores|merges|unknown_token_id)"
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


def declared_edits(file: GGUFFile, original: Original, causes: Collection[str], tried: Collection[str]) -> KeyEdits:
    """For the tokenizer, the pooling and the context length.

    A cause that its own keys did not mend in an earlier round, which `tried` holds, gets more of the source's keys.
    """
    by_cause = {each: _differing(file, original, _KEYS_OF_CAUSE[each]) for each in causes if each in _KEYS_OF_CAUSE}
    edits = {key: value for own in by_cause.values() for key, value in own.items()}
    stubborn = [each for each, own in by_cause.items() if each in _OF_THE_TOKENIZER and (each in tried or not own)]
    # A template that writes BOS gives a chat two.
    if "bos" in stubborn and (templates := _differing(file, original, _TEMPLATES)):
        return edits | templates
    if stubborn or any("tokenizer." in each.problem for each in load_obstacles(file)):
        edits |= _differing(file, original, r"tokenizer\.ggml\..*")
    # By a file's name, llama.cpp decides whether special tokens swallow white space.
    return edits | (_differing(file, original, re.escape(NAME)) if "special_token" in stubborn else {})


def setting_edits(file: GGUFFile, original: Original, repaired: GGUFFile) -> KeyEdits:
    """The fewest changes under the architecture's name with which the file computes what the original does.

    `repaired` is the file's header with all other changes, where only the tensors' names and shapes are new.
    """
    architecture = re.escape(file.metadata[ARCHITECTURE])
    edits = _differing(file, original, rf"({architecture}|xielu|diffusion)\.(?!context_length|pooling_type).*")
    wanted = _meaning(edited(repaired, edits), original)
    for key in list(edits) if wanted else ():
        fewer = {other: value for other, value in edits.items() if other != key}
        if _meaning(edited(repaired, fewer), original) == wanted:
            edits = fewer
    return edits


def edited(file: GGUFFile, edits: KeyEdits) -> GGUFFile:
    return replace(file, fields={key: value for key, value in {**file.fields, **edits}.items() if value is not None})


def described(file: GGUFFile, edits: KeyEdits) -> list[str]:
    def shown(value: GGUFValue) -> str:
        return f"{value.value:.7g}" if isinstance(value.value, float) else reprlib.repr(value.value)

    lines = []
    for key, value in edits.items():
        old = file.fields.get(key)
        if value is None:
            lines.append(f"Removed {key}, which was {old and shown(old)}.")
        elif old and (shown(old) == shown(value) or "..." in shown(value)):
            lines.append(f"Took {key} from the source.")
        else:
            lines.append(f"Set {key} to {shown(value)}; it was {shown(old) if old else 'absent'}.")
    return lines


def _differing(file: GGUFFile, original: Original, pattern: str) -> KeyEdits:
    wanted: Mapping[str, GGUFValue] = original.fields
    keys = [key for key in {**file.fields, **wanted} if re.fullmatch(pattern, key)]
    return {
        key: wanted.get(key)
        for key in keys
        if _plain(wanted.get(key)) != _plain(file.fields.get(key))
        and (key in wanted or not _NEVER_REMOVED.fullmatch(key))
    }


def _plain(field: GGUFValue | None) -> object:
    return field and (field.type, field.value)


def _meaning(file: GGUFFile, original: Original) -> object:
    """What two headers have in common if they compute the same. None for one that llama.cpp would not load."""
    if any(load_obstacles(file)):
        return None
    try:
        model = model_from_gguf(file)
    except NoReferenceError:
        found = compare_keys(replace(file, fields=original.fields), as_text_model(file)).faults
        return ["of no native family", *(each.finding for each in found if not each.warning)]
    except InputError:
        return None
    return model.graph.steps
