"""Compares a GGUF's tokenizer with that of the GGUF it was made from, key by key."""

from collections.abc import Sequence
from contextlib import closing, suppress

from gguf import TokenType

from logitproof.engines.llamacpp.tokenizer import LlamaCppTokenizer
from logitproof.errors import EngineError
from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile
from logitproof.formats.prompts import Prompt
from logitproof.model.chat import renderable_chats
from logitproof.model.pretokenizers import split_alike, splitting_sample
from logitproof.model.vocabulary import (
    FIM_STOP_KEYS,
    GEMMA4_BPE,
    NAME,
    PRETOKENIZER_KEY,
    STOP_KEYS,
    TEMPLATE_KEY,
    WORDPIECE,
    Vocabulary,
    key_of,
)
from logitproof.results.causes import key_remedy
from logitproof.results.findings import Differences, finding
from logitproof.verify.file.parent_keys import both_values, differing_keys
from logitproof.verify.file.tokenizer.stops import NO_GENERATION, compare_stops, compare_suppressed, intended_stops
from logitproof.verify.file.tokenizer.templates import compare_templates
from logitproof.verify.file.tokenizer.vocabularies import first_mismatch

_PREFIX = "tokenizer.ggml."
_LISTS = {"tokens": "vocabulary", "scores": "vocabulary", "merges": "vocabulary", "token_type": "special_token"}
# The other keys that change the ids of a text, each with the cause that it shows.
_SWITCHES = {
    "model": "vocabulary",
    **dict.fromkeys(("precompiled_charsmap", "normalizer.lowercase", "normalizer.strip_accents"), "normalization"),
    **dict.fromkeys(("pre", "add_space_prefix", "remove_extra_whitespaces"), "pretokenizer"),
    **dict.fromkeys(("add_bos_token", "bos_token_id"), "bos"),
    **dict.fromkeys(("add_eos_token", "add_sep_token", "seperator_token_id"), "eos"),
}


def compare_with_parent(
    parent: GGUFFile, file: GGUFFile, prompts: Sequence[Prompt], *, can_run: bool, embeds: bool
) -> Differences:
    """Compares the tokenizers. `can_run` says that llama.cpp is installed, and `embeds` that the model only embeds."""
    differences = Differences()
    with closing(LlamaCppTokenizer(parent)) as source, closing(LlamaCppTokenizer(file)) as stored:
        wanted, found = source.vocabulary, stored.vocabulary
        keys = [key for key in differing_keys(parent, file) if key.startswith("tokenizer.")]
        if not keys and source.strips_like_phi3 == stored.strips_like_phi3:
            differences.summary.append("The tokenizer's keys and chat templates are the same as the source's.")
            return differences
        # llama.cpp loads a tokenizer only under an architecture that it knows, though any of them will do.
        for tokenizer in (source, stored):
            tokenizer.override({ARCHITECTURE: "llama"})
        switches = _switches(wanted, embeds)
        for key in keys:
            values, name = (parent.metadata.get(key), file.metadata.get(key)), key.removeprefix(_PREFIX)
            if name == "scores":
                values = _merge_scores(wanted), _merge_scores(found)
            if name in _LISTS and values[0] != values[1]:
                differences.fail(finding("file", _LISTS[name], _list_difference(key, *values)))
            elif key not in switches and (
                name in (*_LISTS, "suppress_tokens") or key in STOP_KEYS + FIM_STOP_KEYS or key.startswith(TEMPLATE_KEY)
            ):
                continue
            elif key in switches and _matters(key, values, source, stored, prompts, can_run):
                remedy = "" if isinstance(values[0], list) else key_remedy({key: values[0]})
                differences.fail(finding("file", switches[key], both_values(key, *values), remedy=remedy))
            else:
                detail = f"{both_values(key, *values)} No text is known for which that changes the tokens."
                differences.warn(finding("file", "metadata", detail, remedy=key_remedy({key: values[0]})))
        if source.strips_like_phi3 != stored.strips_like_phi3:
            names = parent.metadata.get(NAME), file.metadata.get(NAME)
            detail = f"{both_values(NAME, *names)} With 'phi3' or 'phi-3' in it, special tokens swallow white space."
            differences.fail(finding("file", "special_token", detail, remedy=key_remedy({NAME: names[0]})))
    if embeds:
        differences.skip(NO_GENERATION)
        return differences
    if set(keys) & {*STOP_KEYS, *FIM_STOP_KEYS}:
        differences.add(compare_stops(intended_stops(wanted), found, found.stops()))
    differences.add(compare_suppressed(wanted.suppressed, found))
    differences.add(compare_templates(wanted, found, prompts, None, known=differences))
    return differences


def _switches(vocabulary: Vocabulary, embeds: bool) -> dict[str, str]:
    """Returns the keys that change this vocabulary's ids, each with the cause that it shows."""
    causes = {_PREFIX + name: cause for name, cause in _SWITCHES.items()}
    if vocabulary.kind == WORDPIECE:
        causes[key_of("unknown")] = "special_token"
    elif embeds and vocabulary.add_eos:
        causes[key_of("eos")] = "eos"
    if vocabulary.kind in (WORDPIECE, GEMMA4_BPE):
        del causes[PRETOKENIZER_KEY]
    for end in vocabulary.forced_ends:
        del causes[key_of(f"add_{end}")]
    return causes


def _merge_scores(vocabulary: Vocabulary) -> list[float]:
    """Returns the scores of the ordinary tokens, and 0 for the others, which are never made by merging."""
    return [
        score if vocabulary.type_of(token) == TokenType.NORMAL else 0.0 for token, score in enumerate(vocabulary.scores)
    ]


def _list_difference(key: str, wanted: object, found: object) -> str:
    if not (isinstance(wanted, list) and isinstance(found, list)):
        return f"Only the {'file' if wanted is None else 'source'} has {key}."
    index = first_mismatch(wanted, found)
    return both_values(f"Item {index} of {key}", *(next(iter(each[index:]), None) for each in (wanted, found)))


def _matters(
    key: str,
    values: tuple[object, object],
    source: LlamaCppTokenizer,
    file: LlamaCppTokenizer,
    prompts: Sequence[Prompt],
    can_run: bool,
) -> bool:
    """Says whether a differing key changes any ids. An absent key, or another name, may mean the same to llama.cpp."""
    alike = key == PRETOKENIZER_KEY and split_alike(source.vocabulary.pretokenizer, file.vocabulary.pretokenizer)
    if not can_run or not (alike or None in values):
        return not alike
    if key == _PREFIX + "bos_token_id" and "bos_token" in "".join(file.vocabulary.templates.values()):
        return True
    texts = [splitting_sample(), *(each.text for each in prompts if each.text)]
    texts += [text for _, text in renderable_chats(source.vocabulary, prompts)]
    with suppress(EngineError):
        return any(source.encode(text, add_special=True) != file.encode(text, add_special=True) for text in texts)
    return True
