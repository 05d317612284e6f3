"""The tokenizer's part of the file leg."""

from collections.abc import Callable
from contextlib import closing

from logitproof.backends.llamacpp.process import llamacpp_installed
from logitproof.backends.llamacpp.tokenizer import LlamaCppTokenizer
from logitproof.checks.result import Result
from logitproof.compare.findings import Finding, finding
from logitproof.compare.tokens import bos_is_disputed, compare_tokenization, probe_texts
from logitproof.compare.vocabularies import compare_vocabularies
from logitproof.errors import EngineError, UnsupportedError
from logitproof.formats.prompts import Prompt
from logitproof.model.chat import renderable_chats
from logitproof.model.model import Model
from logitproof.model.tokenizer import SourceTokenizer, source_tokenizer
from logitproof.model.vocabulary import BYTE_LEVEL_BPE

Skip = Callable[[str, bool], None]
"""Lists something as not checked, and says whether a pass needs it."""


def compare_tokenizers(source: Model, file: Model, prompts: list[Prompt], result: Result, skip: Skip) -> list[Finding]:
    try:
        original = source_tokenizer(source)
    except UnsupportedError:
        skip("The tokenizer: the source has no tokenizer.json.", True)
        return []
    if original is None or original.vocabulary.kind != BYTE_LEVEL_BPE:
        skip(
            f"The tokenizer: {'only byte-level BPE is compared' if original else 'the source has none'}.",
            bool(original),
        )
        return []
    assert file.gguf
    with closing(LlamaCppTokenizer(file.gguf)) as stored:
        _list_gaps(original, stored, prompts, skip)
        findings = compare_vocabularies(original, stored.vocabulary, prompts)
        # A wrong vocabulary would only show a second time in the ids.
        if any(found.cause != "chat_template" for found in findings):
            skip("Tokenization, because the vocabularies already differ.", False)
            return findings
        if not llamacpp_installed():
            name = original.vocabulary.pretokenizer
            vouched = name is not None and name == stored.vocabulary.pretokenizer and not original.library.normalizer
            skip("Tokenization by llama.cpp, which is not installed.", not vouched)
            return findings
        texts = probe_texts(original, prompts)
        try:
            differences = compare_tokenization(original, stored, texts)
        except EngineError as error:
            differences = [finding("file", "unknown", f"The file's tokenizer does not run: {error}")]
    if not differences:
        result.summary.append(f"The vocabularies match, and {len(texts)} texts give the same token ids.")
    return findings + differences


def _list_gaps(source: SourceTokenizer, file: LlamaCppTokenizer, prompts: list[Prompt], skip: Skip) -> None:
    wanted, found = source.vocabulary, file.vocabulary
    if found.chat_template and not wanted.chat_template:
        skip("The file's chat template: the source has none.", False)
    elif found.chat_template not in (None, wanted.chat_template):
        if any(renderable_chats(wanted, prompts)):
            skip("The chat template beyond the probe chats, such as tool calls: its text is not the source's.", False)
        else:
            skip("The chat template: its text is not the source's, which renders none of the probe chats.", True)
    if source.has_named_templates:
        skip("The source's chat templates other than the default one.", False)
    if unrecorded := sorted(set(source.stop_tokens) - {wanted.eos, *found.stop_tokens}):
        skip(f"Whether the engine stops at tokens {unrecorded}, as the source does; the file does not say.", False)
    if bos_is_disputed(source, file):
        skip("Whether to add BOS: the file follows tokenizer_config.json, which tokenizer.json contradicts.", True)
