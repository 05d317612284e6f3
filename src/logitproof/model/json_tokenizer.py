"""The tokenizer of a checkpoint that has a `tokenizer.json`, or a file that the same library can be built from."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType

from logitproof.errors import InputError
from logitproof.model.pretokenizers import is_byte_level_bpe, pretokenizer_name
from logitproof.model.sentencepiece_tokenizer import load_model, pieces_of
from logitproof.model.tokenizer import ADDED_SCORE, SPACE_MARK, AddedToken, SourceTokenizer
from logitproof.model.vocabulary import BYTE_LEVEL_BPE, SENTENCEPIECE, WORDPIECE
from logitproof.model.wordpiece import CONTINUATION, marked, wordpiece_facts

OTHER_KIND = "other"


class JsonTokenizer(SourceTokenizer):
    """Reads the file itself, because AutoTokenizer replaces the file's pre-tokenizer for some model types."""

    file_name = "tokenizer.json"

    def __init__(self, folder: Path, vocab_size: int) -> None:
        super().__init__(folder, vocab_size)
        try:
            self.library = self._load()
            self.library.no_truncation()
            self.library.no_padding()
            sample = self.library.encode("a")
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"{self.path}: {error}") from error
        self._add_configured_tokens()
        # A fine-tune may add a padding token without an embedding; it can never be run, and no GGUF holds it.
        self.added_tokens = {
            index: AddedToken.model_validate(token, from_attributes=True)
            for index, token in self.library.get_added_tokens_decoder().items()
            if index < vocab_size
        }
        description = json.loads(self.library.to_str())
        model, texts = description["model"], self.library.get_vocab(with_added_tokens=False)
        pieces = {index: (text, TokenType.NORMAL, ADDED_SCORE) for text, index in texts.items()}
        first, last = (sample.special_tokens_mask[end] == 1 if sample.ids else False for end in (0, -1))
        facts: dict[str, Any] = {"kind": OTHER_KIND}
        if is_byte_level_bpe(description):
            merges = [" ".join(pair) for pair in model["merges"]]
            rule = pretokenizer_name(self.library, self.model_type)
            facts = {"kind": BYTE_LEVEL_BPE, "pretokenizer": rule, "merges": merges}
        elif model["type"] == "BPE" and model.get("byte_fallback"):
            prefixed = self.library.encode("a", add_special_tokens=False).tokens[0].startswith(SPACE_MARK)
            facts = {"kind": SENTENCEPIECE, "pretokenizer": "default", "add_space_prefix": prefixed}
            pieces, self.merges = self._scored(texts, model), [" ".join(pair) for pair in model["merges"]]
        elif model["type"] == "WordPiece" and model["continuing_subword_prefix"] == CONTINUATION:
            facts = wordpiece_facts(self.library, sample.ids[-1] if last else None)
            pieces = {index: (marked(text), kind, score) for index, (text, kind, score) in pieces.items()}
        self._describe(pieces, **facts, bos=sample.ids[0] if first else None, add_bos=first, add_eos=last)
        if facts["kind"] == WORDPIECE:
            self._mark_further_words()

    def encode(self, text: str, add_special: bool) -> list[int]:
        return list(self.library.encode(text, add_special_tokens=add_special).ids)

    def decode(self, token: int) -> str:
        return str(self.library.decode([token]))

    def normalized(self, text: str) -> str:
        if not (normalizer := self.library.normalizer):
            return text
        if self.vocabulary.kind != SENTENCEPIECE:
            return str(normalizer.normalize_str(text))
        plain = str(normalizer.normalize_str(text)).removeprefix(normalizer.normalize_str("a").removesuffix("a"))
        return plain.replace(SPACE_MARK, " ")

    def encode_as_sentencepiece(self, text: str) -> list[int]:
        def encode_run(run: str) -> list[int]:
            spelled = f" {run}".replace(" ", SPACE_MARK) if run else ""
            return [token.id for token in self.library.model.tokenize(spelled)]

        if not self.vocabulary.add_space_prefix or self.normalized(text) != text:
            return self.encode(text, add_special=False)
        return self._around_added_tokens(text, encode_run)

    def _load(self) -> Any:
        return tokenizers.Tokenizer.from_file(str(self.path))

    def _mark_further_words(self) -> None:
        """llama.cpp's converter marks every added token, but llama.cpp then finds only those that are plain words."""
        tokens = self.vocabulary.tokens
        for index, kind in enumerate(self.vocabulary.token_types):
            text = tokens[index]
            is_word = kind == TokenType.USER_DEFINED and text.isalnum() and self.normalized(text).strip() == text
            if is_word or kind == TokenType.UNUSED:
                tokens[index] = marked(text)

    def _add_configured_tokens(self) -> None:
        """transformers also adds the tokens that only `tokenizer_config.json` lists."""
        for index, token in sorted((self.config.added_tokens_decoder or {}).items()):
            if self.library.id_to_token(index % 2**32) is None:
                self.library.add_tokens([tokenizers.AddedToken(**token.model_dump())])
                if self.library.token_to_id(token.content) != index:
                    raise InputError(f"{self.path}: has no place for token {index} of tokenizer_config.json")

    def _scored(self, texts: dict[str, int], model: dict[str, Any]) -> dict[int, tuple[str, TokenType, float]]:
        """llama.cpp merges the pair whose result has the highest score, and keeps no list of merges."""
        scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(model["merges"])))}
        if (beside := self.path.with_name("tokenizer.model")).is_file():
            own = {text: score for text, _, score in pieces_of(load_model(beside)).values()}
            self.has_own_scores = scores.keys() <= own.keys()
            scores = own if self.has_own_scores else scores

        def kind(text: str) -> TokenType:
            if text == model.get("unk_token"):
                return TokenType.UNKNOWN
            return TokenType.BYTE if re.fullmatch(r"<0x[0-9A-F]{2}>", text) else TokenType.NORMAL

        return {index: (text, kind(text), scores.get(text, -1e9)) for text, index in texts.items()}


class VocabFileTokenizer(JsonTokenizer):
    """Builds what transformers does for a BERT that has no `tokenizer.json`."""

    file_name = "vocab.txt"

    def _load(self) -> Any:
        spellings = {f"{kind}_token": self._spelling(kind) for kind in ("unk", "sep", "cls", "pad", "mask")}
        built = tokenizers.BertWordPieceTokenizer(
            str(self.path),
            lowercase=self.config.do_lower_case is not False,
            strip_accents=self.config.strip_accents,
            handle_chinese_chars=self.config.tokenize_chinese_chars is not False,
            **{key: text for key, text in spellings.items() if text},
        )
        return tokenizers.Tokenizer.from_str(built.to_str())
