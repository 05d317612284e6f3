"""Compares the ids that llama.cpp makes of a GGUF's tokenizer with those of the source's."""

from collections.abc import Sequence

from logitproof.compare.findings import Finding, finding
from logitproof.compare.vocabularies import first_mismatch
from logitproof.formats.prompts import Prompt
from logitproof.model.chat import renderable_chats
from logitproof.model.tokenizer import SourceTokenizer, Tokenizer


def probe_texts(source: SourceTokenizer, probes: Sequence[Prompt]) -> list[tuple[str, str]]:
    texts = [(probe.name, probe.text) for probe in probes if probe.text]
    texts += [(probe.name, text) for probe, text in renderable_chats(source.vocabulary, probes)]
    # An added token may swallow the white space around it, which GGUF cannot record.
    added = [token.content for token in source.added_tokens.values()]
    return [*texts, ("added tokens", "".join(f"a {text} b{text}\n" for text in added))]


def compare_tokenization(source: SourceTokenizer, file: Tokenizer, texts: Sequence[tuple[str, str]]) -> list[Finding]:
    """Each text goes in without BOS and EOS, which one more probe covers."""
    cases = [(name, text, False) for name, text in texts]
    if not bos_is_disputed(source, file):
        cases.append(("BOS and EOS", "a", True))
    for name, text, add_special in cases:
        wanted, found = source.encode(text, add_special), file.encode(text, add_special)
        if wanted == found:
            continue
        position = first_mismatch(wanted, found)
        found_text, wanted_text = (
            [source.vocabulary.text_of(token) for token in ids[position : position + 3]] for ids in (found, wanted)
        )
        cause, reason = _cause(source, file, text, add_special)
        detail = f"On probe {name!r}, llama.cpp gives {found_text} where the source gives {wanted_text}.{reason}"
        return [finding("file", cause, detail, position=position)]
    return []


def bos_is_disputed(source: SourceTokenizer, file: Tokenizer) -> bool:
    """Whether the source's two files disagree on adding BOS, and the GGUF follows `tokenizer_config.json`."""
    configured = source.configured_add_bos
    return configured not in (None, source.vocabulary.add_bos) and file.vocabulary.add_bos == configured


def _cause(source: SourceTokenizer, file: Tokenizer, text: str, add_special: bool) -> tuple[str, str]:
    if add_special:
        same_start = source.encode("a", True)[:1] == file.encode("a", True)[:1]
        return ("eos" if same_start else "bos"), ""
    normalizer = source.library.normalizer
    if normalizer and file.encode(normalizer.normalize_str(text), False) == source.encode(text, False):
        return "normalization", " The source normalizes text first; given that text, llama.cpp agrees."
    wanted, found = source.vocabulary.pretokenizer, file.vocabulary.pretokenizer
    if wanted and wanted != found:
        return "pretokenizer", f" tokenizer.ggml.pre is {found!r}, but the source splits text as {wanted!r}."
    return "unknown", ""
