"""The tokenizer's part of the file leg: tokens and ids, BOS and EOS, where generation stops, and chat templates."""

from contextlib import closing
from copy import deepcopy
from functools import partial

from logitproof.engines.llamacpp.process import llamacpp_installed
from logitproof.engines.llamacpp.tokenizer import LlamaCppTokenizer
from logitproof.engines.probes import Probes, tokenizer_probes
from logitproof.errors import EngineError, LoadError, UnsupportedError
from logitproof.model.json_tokenizer import OTHER_KIND
from logitproof.model.model import ModelFiles
from logitproof.model.sharing import is_sharing, keys_of, shared, state_of
from logitproof.model.source_tokenizer import source_tokenizer
from logitproof.model.tokenizer import SourceTokenizer
from logitproof.model.vocabulary import NAME, PRETOKENIZER_KEY, TEMPLATE_KEY, read_vocabulary
from logitproof.results.causes import key_remedy
from logitproof.results.findings import Differences, Finding, finding
from logitproof.verify.file.tokenizer.framing import compare_framing
from logitproof.verify.file.tokenizer.parent import compare_with_parent
from logitproof.verify.file.tokenizer.stops import NO_GENERATION, compare_stops, compare_suppressed, only_embeds
from logitproof.verify.file.tokenizer.templates import compare_templates
from logitproof.verify.file.tokenizer.tokens import TokenizationComparison
from logitproof.verify.file.tokenizer.unrun import judge_unrun
from logitproof.verify.file.tokenizer.vocabularies import compare_vocabularies, is_same_kind


def compare_tokenizers(source: ModelFiles, file: ModelFiles, probes: Probes) -> Differences:
    """In a release, the files that have the same keys are compared once."""
    if not is_sharing():
        return _compare(source, file, probes)
    key = compare_tokenizers, state_of(source), source.extent.vocab_size, keys_of(file), repr(probes.prompts)
    known = shared(key, list[Differences])
    if known:
        return deepcopy(known[0])
    # What keeps llama.cpp from running one file's tokenizer may lie in that file's tensors.
    if (differences := _compare(source, file, probes)).complete:
        known.append(deepcopy(differences))
    return differences


def _compare(source: ModelFiles, file: ModelFiles, probes: Probes) -> Differences:
    differences, prompts, embeds = Differences(), [*tokenizer_probes(), *probes.prompts], only_embeds(file, source)
    if source.gguf:
        return compare_with_parent(source.gguf, file.header, prompts, can_run=llamacpp_installed(), embeds=embeds)
    try:
        original = source_tokenizer(source)
    except UnsupportedError as error:
        reason = str(error).replace(str(source.path), source.path.name, 1).rstrip(".")
        differences.inconclusive(f"The tokenizer, because the source's cannot be read. {reason}.")
        return differences
    if original is None:
        # The source may keep one in a file that we do not know.
        note = "The tokenizer: none was found in the source. Put the model's tokenizer.json there."
        differences.skip(note, needed=not read_vocabulary(file.header).is_empty)
        return differences
    with closing(LlamaCppTokenizer(file.header)) as stored:
        wanted, found = original.vocabulary, stored.vocabulary
        if not is_same_kind(original, found):
            differences.fail(compare_vocabularies(original, found)[0].finding)
            differences.inconclusive("The rest of the tokenizer, because it is of another kind.")
            return differences
        stops = _compare_in_llamacpp(original, stored, probes, differences)
    if stops is None:
        differences.faults += compare_vocabularies(original, found)
        differences.add(compare_framing(original, found, None))
    if embeds:
        differences.skip(NO_GENERATION)
    else:
        differences.add(compare_stops(original.stop_tokens, found, stops or found.stops(), original.stale_stop_tokens))
        differences.add(compare_suppressed(wanted.suppressed, found))
        if file.header.adaptation and wanted.templates and not found.templates:
            differences.warn(_template_kept_by_ollama())
        else:
            encode = partial(original.encode, add_special=False)
            differences.add(compare_templates(wanted, found, prompts, encode, known=differences))
    if wanted.kind == OTHER_KIND:
        differences.skip(
            "Tokens that no built-in text uses: only BPE, SentencePiece and WordPiece are compared in full."
        )
    return differences


def _template_kept_by_ollama() -> Finding:
    detail = "The file has no chat template. Ollama keeps its own beside the file, and that one was not compared."
    remedy = f"To use it outside Ollama, copy the source's template into {TEMPLATE_KEY}."
    return finding("file", "chat_template", detail, remedy=remedy)


def _compare_in_llamacpp(
    source: SourceTokenizer, file: LlamaCppTokenizer, probes: Probes, differences: Differences
) -> set[int] | None:
    """Returns the tokens at which llama.cpp stops, or None if it did not run the tokenizer."""
    own = probes.prompts if probes.users_own else []
    built_in = [*tokenizer_probes(), *([] if own else probes.prompts)]
    if not llamacpp_installed():
        differences.add(judge_unrun(source, file, own))
        return None
    try:
        _start(source, file, differences)
        roles = file.roles()
        stored = compare_vocabularies(source, file.vocabulary, roles.special)
        compared = TokenizationComparison(source, file, stored).compare(built_in, own)
        compared.add(compare_framing(source, file.vocabulary, file))
    except EngineError as error:
        differences.inconclusive("Tokenization, because llama.cpp does not run the file's tokenizer.")
        # Why llama.cpp refuses a file is reported where the whole file is loaded.
        is_reported = isinstance(error, LoadError) and "pre-tokenizer" not in str(error)
        if not is_reported and all(each.warning for each in compare_vocabularies(source, file.vocabulary)):
            cause = "pretokenizer" if "pre-tokenizer" in str(error) else "metadata"
            differences.fail(finding("file", cause, f"The file's tokenizer does not run: {error}"))
        return None
    differences.add(compared)
    return roles.stops


def _start(source: SourceTokenizer, file: LlamaCppTokenizer, differences: Differences) -> None:
    """Loads the tokenizer. If one key keeps llama.cpp from that, it is reported, and the rest goes on without it."""
    try:
        file.start()
    except LoadError as error:
        if "pre-tokenizer" in str(error) and source.vocabulary.pretokenizer:
            cause, change = "pretokenizer", {PRETOKENIZER_KEY: source.vocabulary.pretokenizer}
        elif file.strips_like_phi3:
            # llama.cpp then looks for Phi-3's own tokens.
            cause, change = "metadata", {NAME: "model"}
        else:
            raise
        file.override(change)
        file.start()
        detail = f"With the file's {next(iter(change))}, {error}"
        differences.fail(finding("file", cause, detail, remedy=key_remedy(change)))
