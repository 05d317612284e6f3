"""With no llama.cpp, a correct file passes, and a file whose keys llama.cpp would read otherwise does not."""

import pytest
from tokenizers import normalizers, processors

from benchmarks.unloadable import without_llamacpp
from logitproof import api
from tests.tiny import change_tokenizer, rewrite_gguf, write_checkpoint, write_jsonl


@pytest.fixture
def verdict(tmp_path, ids_file):
    def verify(source, path, keys=None, prompts=ids_file):
        changed = rewrite_gguf(path, tmp_path / "changed.gguf", keys)
        with without_llamacpp():
            return api.verify(changed, source=source, engine="none", prompts=prompts).as_dict()["legs"]["file"]

    return verify


def test_a_normalizer_is_no_doubt_unless_it_changes_the_users_own_prompt(tmp_path, verdict):
    source = change_tokenizer(write_checkpoint(tmp_path / "source"), normalizer=normalizers.NFC())
    api.convert(source, path := tmp_path / "m.gguf")
    assert verdict(source, path) == "pass"
    assert verdict(source, path, prompts=write_jsonl(tmp_path / "own.jsonl", {"text": "e\u0301"})) == "inconclusive"


@pytest.mark.slow
def test_gemma4s_vocabulary_passes(gemma4_vocabulary, verdict):
    assert verdict(*gemma4_vocabulary) == "pass"
    assert verdict(*gemma4_vocabulary, {"tokenizer.ggml.model": "llama"}) == "inconclusive"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen35", "phi3", "bert"])
def test_each_kind_of_tokenizer_passes(pairs, verdict, name):
    assert verdict(pairs / name, pairs / f"{name}.gguf") == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gemma3", {"tokenizer.ggml.add_space_prefix": True}),
        ("gemma3", {"general.name": "Phi-3"}),
        ("bert", {"tokenizer.ggml.normalizer.lowercase": False}),
    ],
)
def test_a_key_that_changes_the_ids_prevents_a_pass(pairs, verdict, name, keys):
    assert verdict(pairs / name, pairs / f"{name}.gguf", keys) == "inconclusive"


def test_an_absent_key_must_have_the_default_that_the_source_needs(tmp_path, verdict):
    source = write_checkpoint(tmp_path / "source")
    bos = processors.TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    api.convert(change_tokenizer(source, post_processor=bos), path := tmp_path / "m.gguf")
    assert verdict(source, path) == "pass"
    assert verdict(source, path, {"tokenizer.ggml.add_bos_token": None}) == "inconclusive"
