"""Compares the BOS and EOS tokens that a GGUF and its source put around a text."""

from collections.abc import Iterator

from logitproof.model.tokenizer import SourceTokenizer, Tokenizer
from logitproof.model.vocabulary import WORDPIECE, Vocabulary, key_of
from logitproof.results.causes import key_remedy
from logitproof.results.findings import Differences, FileFault, finding
from logitproof.verify.file.parent_keys import both_values

_BOS_KEY = "tokenizer.ggml.bos_token_id"


def compare_framing(source: SourceTokenizer, file: Vocabulary, running: Tokenizer | None) -> Differences:
    """Compares BOS and EOS. `running` is the file's tokenizer in llama.cpp, which alone knows what no key means."""
    wanted, differences = source.vocabulary, Differences()
    ids = running and (source.encode("a", add_special=True), running.encode("a", add_special=True))
    adds = {"bos": file.add_bos, "eos": file.add_eos} | dict.fromkeys(file.forced_ends, True)
    if running and ids and (plain := running.encode("a", add_special=False)):
        adds = {"bos": ids[1][:1] != plain[:1], "eos": ids[1][-1:] != plain[-1:]}
    for end, added in adds.items():
        key, name = f"tokenizer.ggml.add_{end}_token", end.upper()
        by_tokenizer, by_config = getattr(wanted, f"add_{end}"), getattr(source.config, f"add_{end}_token")
        if by_config not in (None, by_tokenizer):
            which = "tokenizer_config.json" if added == by_config else "tokenizer.json"
            followed = "" if added is None else f" The file follows {which}."
            detail = f"tokenizer.json and tokenizer_config.json disagree on whether to add {name}.{followed}"
            remedy = f"Ask the model's publisher which is meant. The file's choice is in {key}."
            differences.warn(finding("file", end, detail, remedy=remedy))
        elif added not in (None, by_tokenizer):
            detail = f"The {'file' if added else 'source'} adds {name} to a text, and the other does not."
            if getattr(file, f"add_{end}") == by_tokenizer or end in file.forced_ends:
                differences.warn(finding("engine", end, f"{detail} llama.cpp overrules {key} for this tokenizer."))
            else:
                differences.fail(finding("file", end, detail, remedy=key_remedy({key: by_tokenizer})), ids or None)
    matters = file.bos is not None or wanted.add_bos or "bos_token" in "".join(wanted.templates.values())
    first = ids[1][0] if ids and wanted.add_bos and adds["bos"] else file.bos
    if matters and wanted.bos not in (None, first) and not differences.failed("bos"):
        detail = f"BOS is token {first} in the file and {wanted.bos} in the source."
        found = finding("file", "bos", detail, remedy=key_remedy({_BOS_KEY: wanted.bos}))
        differences.fail(found, ids if ids and ids[0] != ids[1] else None)
    if wanted.kind == WORDPIECE:
        _compare_separator(wanted, file, ids or None, differences)
    if ids and not differences.faults and ids[0] != ids[1] and source.encode("a", add_special=False) == plain:
        differences.faults.append(_other_frame(source, *ids))
    if wanted.kind == WORDPIECE:
        differences.faults += _unheeded_keys(wanted, file)
    return differences


def _compare_separator(
    wanted: Vocabulary, file: Vocabulary, ids: tuple[list[int], list[int]] | None, differences: Differences
) -> None:
    """Compares WordPiece's separator, with which llama.cpp ends a text instead of EOS."""
    last = ids[1][-1] if ids else file.separator
    if wanted.add_eos and last not in (None, wanted.separator):
        detail = f"A text ends with token {last} in the file and {wanted.separator} in the source."
        remedy = key_remedy({key_of("separator"): wanted.separator})
        differences.fail(finding("file", "eos", detail, remedy=remedy), ids)


def _unheeded_keys(wanted: Vocabulary, file: Vocabulary) -> Iterator[FileFault]:
    """Warns of a WordPiece's wrong keys that llama.cpp does not use when it tokenizes one text."""
    # Older converters ask for the separator in place of EOS, which comes to the same.
    ends = {"add_eos": "eos"} if file.add_sep is False else {}
    causes = {"add_bos": "bos", **ends, "eos": "eos", "padding": "special_token", "mask": "special_token"}
    for name, cause in causes.items():
        values = getattr(wanted, name), getattr(file, name)
        if None not in values and values[0] != values[1] and values[0] is not False:
            detail = f"{both_values(key_of(name), *values)} It changes no text's ids in llama.cpp, but may elsewhere."
            yield FileFault(finding("file", cause, detail, remedy=key_remedy({key_of(name): values[0]})), warning=True)


def _other_frame(source: SourceTokenizer, wanted: list[int], found: list[int]) -> FileFault:
    texts = [[source.vocabulary.text_of(token) for token in ids] for ids in (found, wanted)]
    detail = f"llama.cpp makes {texts[0]} of the text 'a', and the source {texts[1]}."
    if len(wanted) != len(found):
        limit = finding("engine", "bos", f"{detail} A GGUF can add only one token at each end.")
        return FileFault(limit, token_ids=(wanted, found), warning=True)
    key = key_of("eos")
    return FileFault(finding("file", "eos", detail, remedy=key_remedy({key: wanted[-1]})), token_ids=(wanted, found))
