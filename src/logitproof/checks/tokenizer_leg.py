"""The tokenizer's part of the file leg."""

from collections.abc import Callable
from contextlib import closing

from logitproof.backends.llamacpp.process import HOW_TO_INSTALL, llamacpp_installed
from logitproof.backends.llamacpp.tokenizer import LlamaCppTokenizer
from logitproof.checks.probes import TOKENIZER_PROBES, Probes
from logitproof.checks.result import Result
from logitproof.compare.findings import FileFault, finding
from logitproof.compare.tokens import bos_is_disputed, compare_tokenization, other_pretokenizer
from logitproof.compare.vocabularies import compare_vocabularies
from logitproof.errors import EngineError, UnsupportedError
from logitproof.formats.prompts import Prompt, read_prompts
from logitproof.model.chat import renderable_chats
from logitproof.model.json_tokenizer import OTHER_KIND
from logitproof.model.model import ModelFiles
from logitproof.model.source_tokenizer import source_tokenizer
from logitproof.model.tokenizer import SourceTokenizer
from logitproof.model.vocabulary import BYTE_LEVEL_BPE

Skip = Callable[[str, bool], None]
"""Lists something as not checked, and says whether a pass needs it."""


def compare_tokenizers(
    source: ModelFiles, file: ModelFiles, probes: Probes, result: Result, skip: Skip
) -> list[FileFault]:
    try:
        original = source_tokenizer(source)
    except UnsupportedError:
        skip("The tokenizer: the source has neither tokenizer.json nor tokenizer.model.", True)
        return []
    if original is None:
        skip("The tokenizer: the source has none.", False)
        return []
    assert file.gguf
    prompts = [*read_prompts(TOKENIZER_PROBES), *probes.prompts]
    with closing(LlamaCppTokenizer(file.gguf)) as stored:
        _list_gaps(original, stored, prompts, skip)
        static = compare_vocabularies(original, stored.vocabulary, prompts)
        unpriced = [FileFault(each.finding) for each in static]
        if original.vocabulary.kind not in (stored.vocabulary.kind, OTHER_KIND):
            return unpriced
        if not llamacpp_installed():
            skip(f"Tokenization by llama.cpp; {HOW_TO_INSTALL}.", not _vouched_for(original, stored, prompts))
            return unpriced
        try:
            report = compare_tokenization(original, stored, prompts, static)
        except EngineError as error:
            cause = "pretokenizer" if "pre-tokenizer" in str(error) else "unknown"
            skip("Tokenization, because llama.cpp does not run the file's tokenizer.", True)
            broken = FileFault(finding("file", cause, f"The file's tokenizer does not run: {error}"))
            return unpriced if unpriced and cause == "unknown" else [*unpriced, broken]
    if report.spaced_otherwise:
        skip(
            f"Whether text gets a space before it on {len(report.spaced_otherwise)} probes, such as "
            f"{report.spaced_otherwise[0]!r}: llama.cpp follows SentencePiece's rule, and tokenizer.json another.",
            False,
        )
    if not report.faults:
        result.summary.append(f"{report.texts - len(report.spaced_otherwise)} texts give the same token ids.")
        if other_pretokenizer(original, stored):
            skip(
                f"Other texts: the pre-tokenizer {stored.vocabulary.pretokenizer!r} is not the source's by name.", False
            )
    return report.faults


def _vouched_for(source: SourceTokenizer, file: LlamaCppTokenizer, prompts: list[Prompt]) -> bool:
    """Whether equal vocabularies are known to give equal ids."""
    wanted = source.vocabulary
    same_splitting = wanted.kind == BYTE_LEVEL_BPE and wanted.pretokenizer == (file.vocabulary.pretokenizer or "")
    return same_splitting and all(source.normalized(each.text) == each.text for each in prompts if each.text)


def _list_gaps(source: SourceTokenizer, file: LlamaCppTokenizer, prompts: list[Prompt], skip: Skip) -> None:
    wanted, found = source.vocabulary, file.vocabulary
    if found.chat_template and not wanted.chat_template:
        skip("The file's chat template: the source has none.", False)
    elif found.chat_template not in (None, wanted.chat_template):
        if any(renderable_chats(wanted, prompts)):
            skip("The chat template beyond the probe chats, such as tool calls: its text is not the source's.", False)
        else:
            skip("The chat template: its text is not the source's, which renders none of the probe chats.", True)
    if wanted.kind == OTHER_KIND:
        skip("The stored tokens beyond those of the probes: only BPE and SentencePiece are compared in full.", False)
    if source.has_named_templates:
        skip("The source's chat templates other than the default one.", False)
    if unrecorded := sorted(set(source.stop_tokens) - {wanted.eos, *found.stop_tokens}):
        skip(f"Whether the engine stops at tokens {unrecorded}, as the source does; the file does not say.", False)
    if bos_is_disputed(source, file):
        skip("Whether to add BOS: the file follows tokenizer_config.json, which tokenizer.json contradicts.", True)
