"""From bytes to token ids, by `tokenizer.json` and by llama.cpp on the GGUF."""

import hashlib
import struct
from contextlib import closing
from itertools import accumulate, product
from pathlib import Path
from typing import Any

import transformers

from logitproof.contract.claims import Claims
from logitproof.contract.fixtures import tokenizer_of, vocabulary_file
from logitproof.engines.llamacpp.tokenizer import LlamaCppTokenizer
from logitproof.engines.probes import DEFAULT_PROBES, TOKENIZER_PROBES, encode, identity
from logitproof.formats.prompts import read_prompts
from logitproof.model.json_tokenizer import JsonTokenizer
from logitproof.model.subject import Subject

POLICIES = {
    "parsed": "Text that spells a control token becomes that token. This is how prompts are read.",
    "literal": "Text that spells a control token is split like any other text.",
}
_SPLIT_CODE_POINT = "𝔘"

# Byte-level BPE spells a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


def golden_texts(source: JsonTokenizer) -> dict[str, str]:
    vocabulary = source.vocabulary
    return {
        "empty": "",
        "one space": " ",
        "Latin": "Straße, façade, Ångström; the quick brown fox.",
        "NUL": "a\0b\0",
        "split code point": _SPLIT_CODE_POINT,
        "BOS and EOS": f"{vocabulary.text_of(vocabulary.bos)}text{vocabulary.text_of(vocabulary.eos)}",
        **{prompt.name: prompt.text for prompt in read_prompts(TOKENIZER_PROBES) if prompt.text},
    }


def tokenizer_dual_source_agreement(claims: Claims, subject: Subject, scratch: Path) -> None:
    source = tokenizer_of(subject.model)
    texts, records = golden_texts(source), []
    claims.require(len(texts) >= 20, "there are 20 golden texts or more")
    with closing(LlamaCppTokenizer(vocabulary_file(subject.model, scratch / "vocabulary.gguf"))) as file:
        for (name, text), policy in product(texts.items(), POLICIES):
            expected, actual = _by_source(source, text, policy), _by_llamacpp(file, text, policy)
            for key in expected:
                claims.require(expected[key] == actual[key], f"{name}, {policy}: the {key} are the same")
            claims.require(actual["decoded"] == text.encode().hex(), f"{name}, {policy}: it decodes to its own bytes")
            records.append({"name": name, "text": text, "policy": policy, "source": expected, "llamacpp": actual})
        for text in ("", "text"):
            claims.require(
                source.encode(text, add_special=True) == file.encode(text, add_special=True),
                f"BOS and EOS around {text!r} agree",
            )
        claims.require(
            len(file.encode(_SPLIT_CODE_POINT, add_special=False)) > 1, "one code point really is split across tokens"
        )
        parsed, literal = (
            file.encode(texts["BOS and EOS"], add_special=False, parse_special=parse) for parse in (True, False)
        )
        claims.require(len(parsed) < len(literal), "the two policies really differ")
    claims.result.attachments["golden"] = {"policies": POLICIES, "texts": records}


def _by_source(source: JsonTokenizer, text: str, policy: str) -> dict[str, Any]:
    library = source.library
    library.encode_special_tokens = policy == "literal"
    encoding = library.encode(text, add_special_tokens=False)
    library.encode_special_tokens = False
    added = library.get_added_tokens_decoder()
    pieces = [
        spelled.encode() if token in added else bytes(_BYTE_OF[char] for char in spelled)
        for token, spelled in zip(encoding.ids, encoding.tokens, strict=True)
    ]
    decoded = library.decode(encoding.ids, skip_special_tokens=False).encode()
    return _record(encoding.ids, pieces, encoding.offsets, decoded)


def _by_llamacpp(file: LlamaCppTokenizer, text: str, policy: str) -> dict[str, Any]:
    ids = file.encode(text, add_special=False, parse_special=policy == "parsed")
    pieces = file.pieces(ids)
    # llama.cpp gives no offsets, so they come from the pieces: the characters that each one touches.
    owner = [index for index, char in enumerate(text) for _ in char.encode()]
    ends = accumulate(map(len, pieces))
    touched = [owner[end - len(piece) : end] or [-1] for piece, end in zip(pieces, ends, strict=True)]
    return _record(ids, pieces, [(chars[0], chars[-1] + 1) for chars in touched], b"".join(pieces))


def _record(ids: list[int], pieces: list[bytes], offsets: list[tuple[int, int]], decoded: bytes) -> dict[str, Any]:
    return {"ids": ids, "pieces": [piece.hex() for piece in pieces], "offsets": offsets, "decoded": decoded.hex()}


def raw_prompt_identity(claims: Claims, subject: Subject, scratch: Path) -> None:
    source = tokenizer_of(subject.model)
    claims.require(source.vocabulary.chat_template, "the model has a chat template")
    if not source.vocabulary.chat_template:
        return
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(subject.model.path)
    records = []
    with closing(LlamaCppTokenizer(vocabulary_file(subject.model, scratch / "vocabulary.gguf"))) as file:
        for path in (DEFAULT_PROBES, TOKENIZER_PROBES):
            for prompt, raw in zip(read_prompts(path), path.read_bytes().splitlines(), strict=True):
                text = prompt.text or ""
                if prompt.messages:
                    chat = [message.as_given() for message in prompt.messages]
                    reply = chat[-1]["role"] != "assistant"
                    text = theirs.apply_chat_template(chat, tokenize=False, add_generation_prompt=reply)
                ids = theirs.encode(text, add_special_tokens=not prompt.messages)
                forms = {"raw": raw, "rendered": text.encode(), "token_ids": struct.pack(f"<{len(ids)}q", *ids)}
                expected = {"name": prompt.name, "raw": raw.decode(), "rendered": text, "token_ids": ids}
                expected |= {f"{form}_sha256": hashlib.sha256(data).hexdigest() for form, data in forms.items()}
                records.append(identity(prompt, *encode(prompt, source)))
                claims.require(records[-1] == expected, f"{prompt.name}: as transformers renders and encodes it")
                claims.require(identity(prompt, *encode(prompt, file)) == expected, f"{prompt.name}: so from the GGUF")
    claims.result.attachments["prompts"] = records
