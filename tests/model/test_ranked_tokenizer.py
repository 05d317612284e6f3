import base64
import json

import pytest
from transformers.integrations.mistral import MistralConverter

from logitproof import api
from logitproof.engines.probes import tokenizer_probes
from logitproof.formats.gguf_reader import read_gguf
from logitproof.model.generic_family import open_generic
from logitproof.model.pretokenizers import PRETOKENIZERS, splitting_sample
from logitproof.model.source_tokenizer import source_tokenizer
from tests.tiny import places, rewrite_gguf, write_checkpoint

# Both "t he" and "th e" spell the fourth, and only the first can occur, because "he" has the lower rank.
TOKENS = [*(bytes([byte]) for byte in range(256)), b"he", b"th", b" t", b"the", b"in", b"ing", b"12", b"  "]
ENCODED = [base64.b64encode(each).decode() for each in TOKENS]
PATTERNS = {each.name: each.patterns[0] for each in PRETOKENIZERS}
MERGES = "tokenizer.ggml.merges"


def with_tekken(folder, listed=("<unk>", "<s>", "</s>", "[THINK]")):
    config = {"pattern": PATTERNS["tekken"], "default_vocab_size": 24 + len(TOKENS) - 1, "version": "v7"}
    tekken = {
        "config": config | {"default_num_special_tokens": 24},
        "vocab": [{"rank": rank, "token_bytes": each} for rank, each in enumerate(ENCODED)],
        "special_tokens": listed and [{"rank": rank, "token_str": each} for rank, each in enumerate(listed)],
    }
    (write_checkpoint(folder, tokenizer=False) / "tekken.json").write_text(json.dumps(tekken))
    return folder


def with_tiktoken(folder):
    lines = "".join(f"{each} {rank}\n" for rank, each in enumerate(ENCODED))
    (write_checkpoint(folder, tokenizer=False) / "tiktoken.model").write_text(lines)
    added = {264: {"content": "[BOS]", "special": True}, 265: {"content": "[EOS]", "special": True}}
    config = {"added_tokens_decoder": added | {267: {"content": "<think>"}}, "bos_token": "[BOS]", "eos_token": "[EOS]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def tokenizer_of(folder):
    return source_tokenizer(open_generic(folder))


@pytest.mark.slow
def test_tekken_gives_the_ids_that_transformers_gives(tmp_path):
    source = with_tekken(tmp_path / "m")
    ours, theirs = tokenizer_of(source), MistralConverter(source / "tekken.json").converted()
    for text in (splitting_sample(), "the[THINK]<SPECIAL_9>  x", *(each.text or "" for each in tokenizer_probes())):
        assert ours.encode(text, add_special=True) == [1, *theirs.encode(text).ids]


def test_an_older_tekken_has_the_usual_special_tokens(tmp_path):
    vocabulary = tokenizer_of(with_tekken(tmp_path / "m", listed=None)).vocabulary
    assert [vocabulary.tokens[each] for each in (3, vocabulary.padding, 20)] == ["[INST]", "<pad>", "<SPECIAL_20>"]


def test_tiktoken_has_reserved_tokens_and_the_rule_that_the_models_code_states(tmp_path):
    source = with_tiktoken(tmp_path / "m")
    assert tokenizer_of(source).encode("the<|reserved_token_266|><think>12", add_special=True) == [259, 266, 267, 262]
    code = f"raise SystemExit\nclass Tokenizer:\n    pat_str = '|'.join([{PATTERNS['qwen2']!r}])\n"
    (source / "tokenization_own.py").write_text(code)
    assert tokenizer_of(source).vocabulary.pretokenizer == "qwen2"
    assert source / "tokenization_own.py" in open_generic(source).files


@pytest.mark.slow
@pytest.mark.parametrize(("write", "rule"), [(with_tekken, "tekken"), (with_tiktoken, "kimi-k2")])
def test_a_ranked_vocabulary_is_converted_and_compared(tmp_path, ids_file, write, rule):
    api.convert(source := write(tmp_path / "m"), own := tmp_path / "own.gguf")
    assert read_gguf(own).metadata["tokenizer.ggml.pre"] == rule

    def verified(change):
        path = rewrite_gguf(own, tmp_path / "changed.gguf", {MERGES: change})
        return api.verify(path, source=source, engine="none", prompts=ids_file)

    idle_lost, needed_lost = (
        verified(lambda merges, lost=lost: [x for x in merges if x != lost]) for lost in ("th e", "t he")
    )
    assert (verified(list).verdict, idle_lost.verdict) == ("pass", "pass")
    assert places(needed_lost) == places(verified(lambda merges: merges[::-1])) == [("file", "vocabulary", None)]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("tekken.json", "{}", "not a Tekken vocabulary"),
        ("tiktoken.model", "IQ== zero\n", "a token in base64 and its rank"),
        ("tiktoken.model", "IQ== 0\n", "a token for each byte"),
        ("spiece.model", "", "none was found in the source"),
    ],
)
def test_a_tokenizer_that_cannot_be_read_prevents_a_pass(tmp_path, converted, ids_file, name, content, reason):
    (write_checkpoint(source := tmp_path / "m", tokenizer=False) / name).write_text(content)
    result = api.verify(converted(), source=source, engine="none", prompts=ids_file)
    assert (result.verdict, reason in result.as_dict()["inconclusive_because"]) == ("inconclusive", True)
