"""Reads the tokenizers that list tokens by rank and have no merges: `tekken.json` and Kimi's `tiktoken.model`.

Both join the two neighbours whose result has the lowest rank. That is a byte-level BPE with a merge for every way of
splitting a token in two.
"""

import ast
import base64
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import tokenizers
from gguf.vocab import bytes_to_unicode
from pydantic import Base64Bytes, BaseModel, Field
from tokenizers import decoders, models, processors

from logitproof.errors import InputError, UnsupportedError
from logitproof.formats.files import read_json_object, read_text
from logitproof.formats.validation import validated
from logitproof.model.json_tokenizer import JsonTokenizer
from logitproof.model.pretokenizers import PRETOKENIZERS, Pretokenizer
from logitproof.model.tokenizer import TEKKEN_FILE, TIKTOKEN_FILE, TOKENIZER_CODE

_MOST_BYTES = 2**28
_LETTERS = bytes_to_unicode()
# A tekken.json up to version 7 may list no special tokens. Unless tokenizer_config.json does, it then has these.
_FIRST_TEKKEN_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
_KIMI_SPECIAL_TOKENS = 256


class RankedTokenizer(JsonTokenizer):
    def __init__(self, folder: Path, vocab_size: int) -> None:
        try:
            super().__init__(folder, vocab_size)
        except InputError as error:
            raise UnsupportedError(str(error)) from error

    def merges_alike(self, merges: Sequence[str]) -> bool:
        """Converters derive different lists. A list is right if it goes by rank and has each merge that can occur."""
        if merges == self.vocabulary.merges:
            return True
        ranks, listed = self.library.get_vocab(with_added_tokens=False), set(merges)
        if not listed.issubset(self.vocabulary.merges):
            return False
        if any(ranks[first.replace(" ", "")] > ranks[then.replace(" ", "")] for first, then in pairwise(merges)):
            return False
        incomplete = {each.replace(" ", "") for each in self.vocabulary.merges if each not in listed}
        return listed.issuperset(filter(None, (_last_merge(token, ranks) for token in incomplete)))


class _TekkenConfig(BaseModel):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int = Field(ge=0, le=2**20)


class _TekkenToken(BaseModel):
    rank: int
    token_bytes: Base64Bytes


class _TekkenSpecial(BaseModel):
    rank: int
    token_str: str


class _Tekken(BaseModel):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenSpecial] | None = None


class TekkenTokenizer(RankedTokenizer):
    """Its special tokens come first, and it puts BOS before each text."""

    file_name = TEKKEN_FILE

    def _load(self) -> Any:
        tekken = validated(_Tekken, read_json_object(self.path), "not a Tekken vocabulary")
        count, size = tekken.config.default_num_special_tokens, tekken.config.default_vocab_size
        listed = {each.rank: each.token_str for each in tekken.special_tokens or ()}
        configured = {index: each.content for index, each in (self.config.added_tokens_decoder or {}).items()}
        named = listed or configured or dict(enumerate(_FIRST_TEKKEN_TOKENS))
        special = {named.get(index, f"<SPECIAL_{index}>"): index for index in range(count)}
        ids = {each.token_bytes: count + each.rank for each in tekken.vocab if count + each.rank < size}
        library = _byte_level_bpe(ids, special, tekken.config.pattern)
        library.add_special_tokens(list(special))
        library.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", special["<s>"])])
        usual = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
        self._named = usual | self._named
        return library


class TiktokenTokenizer(RankedTokenizer):
    """Its special tokens come last, and `tokenizer_config.json` names some of them."""

    file_name = TIKTOKEN_FILE

    def _load(self) -> Any:
        lines = (line.split() for line in read_text(self.path, _MOST_BYTES).splitlines() if line.strip())
        try:
            ids = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        except ValueError as error:
            raise InputError("each line must hold a token in base64 and its rank") from error
        configured, added = self.config.added_tokens_decoder or {}, {}
        for index in range(len(ids), len(ids) + _KIMI_SPECIAL_TOKENS):
            text = configured[index].content if index in configured else f"<|reserved_token_{index}|>"
            is_special = configured[index].special if index in configured else True
            added[index] = tokenizers.AddedToken(text, special=is_special, normalized=False)
        within = {index: token for index, token in added.items() if index < self._vocab_size}
        library = _byte_level_bpe(ids, {token.content: index for index, token in within.items()}, self._pattern())
        library.add_tokens(list(within.values()))
        return library

    def _pattern(self) -> str:
        """Only the model's code says how text is split. It is read and never run. Without it, Kimi's rule applies."""
        code = sorted(self._folder.glob(TOKENIZER_CODE))
        if not code:
            return next(each for each in PRETOKENIZERS if each.name == "kimi-k2").patterns[0]
        for node in (node for path in code for node in ast.walk(ast.parse(read_text(path, _MOST_BYTES)))):
            match node:
                case ast.Assign([ast.Name("pat_str")], ast.Constant(str(pattern))):
                    return pattern
                case ast.Assign([ast.Name("pat_str")], ast.Call(ast.Attribute(ast.Constant("|"), "join"), [parts])):
                    return "|".join(ast.literal_eval(parts))
        raise InputError(f"{code[0].name} does not state how text is split; put a tokenizer.json beside it")


def _byte_level_bpe(ids: Mapping[bytes, int], special: Mapping[str, int], pattern: str) -> Any:
    """Builds the tokenizer from each token's id, which rises with its rank."""
    vocabulary = {token.decode("latin-1").translate(_LETTERS): ids[token] for token in sorted(ids, key=ids.__getitem__)}
    if len(vocabulary) < 256 or len({*vocabulary.values(), *special.values()}) != len(vocabulary | dict(special)):
        raise InputError("it must have a token for each byte, and each token and each rank only once")
    merges = []
    for token in vocabulary:
        splits = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
        known = [(left, right) for left, right in splits if left in vocabulary and right in vocabulary]
        merges += sorted(known, key=lambda pair: vocabulary[pair[0]])
    library = tokenizers.Tokenizer(models.BPE(vocabulary | dict(special), merges, ignore_merges=True))
    library.pre_tokenizer, library.decoder = Pretokenizer("", (pattern,)).built(), decoders.ByteLevel()
    return library


def _last_merge(token: str, ranks: Mapping[str, int]) -> str | None:
    """Returns the merge that completes a token from its bytes, or None if merges of lower rank do not lead to it."""
    parts = list(token)
    while len(parts) > 2:
        rank, at = min((ranks.get(left + right, ranks[token]), at) for at, (left, right) in enumerate(pairwise(parts)))
        if rank >= ranks[token]:
            return None
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return " ".join(parts)
