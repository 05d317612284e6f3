"""Judges a file's tokenizer where llama.cpp is not there to run it.

With the source's tokens, and with the keys that our converter writes, a file tokenizes as well as any GGUF can.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from gguf import TokenType

from logitproof.engines.llamacpp.process import HOW_TO_INSTALL
from logitproof.engines.llamacpp.tokenizer import LlamaCppTokenizer
from logitproof.formats.prompts import Prompt
from logitproof.model.pretokenizers import split_alike
from logitproof.model.tokenizer import SourceTokenizer
from logitproof.model.vocabulary import PRETOKENIZER_KEY, SENTENCEPIECE, Vocabulary, key_of
from logitproof.results.findings import Differences
from logitproof.verify.file.tokenizer.tokens import key_changes
from logitproof.verify.file.tokenizer.vocabularies import loosely_typed

# Under these names llama.cpp adds BOS to a text unless the file says otherwise, as it does for SentencePiece.
_ADDING_BOS = (
    *("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "pixtral"),
    *("midm-2.0", "lfm2", "jina-v5-nano", "tekken", "chameleon"),
)


def judge_unrun(source: SourceTokenizer, file: LlamaCppTokenizer, users_own: Sequence[Prompt]) -> Differences:
    """Judges all but the tokens and the merges, which are compared elsewhere. Any doubt prevents a pass."""
    differences, doubt = Differences(), next(_doubts(source, file, users_own), None)
    reason = doubt or "The file has the keys that the source calls for."
    differences.skip(f"Tokenization by llama.cpp. {reason} To run it, {HOW_TO_INSTALL}.", needed=bool(doubt))
    return differences


def _doubts(source: SourceTokenizer, file: LlamaCppTokenizer, users_own: Sequence[Prompt]) -> Iterator[str]:
    wanted, found = source.vocabulary, file.vocabulary
    if wanted.pretokenizer is None:
        yield "The source splits text in a way for which we know no keys."
    for change in key_changes(source, file):
        if not (change.key == PRETOKENIZER_KEY and split_alike(wanted.pretokenizer, found.pretokenizer)):
            yield change.reason
    if found.kind != SENTENCEPIECE and found.add_space_prefix:
        yield f"The file sets {key_of('add_space_prefix')}."
    if found.kind == SENTENCEPIECE and not (source.has_own_scores or _merges_in_the_same_order(wanted, found)):
        yield "The file's scores do not give the order of the source's merges."
    if mistyped := loosely_typed(wanted, found):
        yield f"Token {min(mistyped)} is an added token on one side only."
    usual = {"bos": found.kind == SENTENCEPIECE or found.pretokenizer in _ADDING_BOS, "eos": False}
    for end, is_added in usual.items():
        name = f"add_{end}"
        if getattr(found, name) is None and end not in found.forced_ends and getattr(wanted, name) != is_added:
            yield f"The file lacks {key_of(name)}, and llama.cpp's default is not what the source does."
    for prompt in users_own:
        if prompt.text and source.normalized(prompt.text) != prompt.text:
            yield f"The source normalizes the prompt {prompt.name!r}, and llama.cpp may not."


def _merges_in_the_same_order(wanted: Vocabulary, found: Vocabulary) -> bool:
    """Says whether the file's scores order the merges as the source's do. llama.cpp merges the highest score first."""
    if len(found.scores) < len(wanted.scores):
        return False
    merged = [
        token for token, text in enumerate(wanted.tokens) if wanted.type_of(token) == TokenType.NORMAL and text[1:]
    ]
    scores = sorted((wanted.scores[token], found.scores[token]) for token in merged)
    return all(lower[1] < higher[1] for lower, higher in pairwise(scores) if lower[0] < higher[0])
