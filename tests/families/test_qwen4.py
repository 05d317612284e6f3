import json
import shutil
from itertools import pairwise

import numpy as np
import pytest

from logitproof import api
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.torch_backend import TorchBackend
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.formats.gguf_reader import read_gguf
from logitproof.model.model import open_model
from tests.tiny import TOKEN_IDS, edit_json, keys_of, places, rewrite_gguf, write_jsonl

pytestmark = pytest.mark.slow

NO_INDEXER = {"qwen4exp.attention.compress_ratios": [0, 0]}


@pytest.fixture
def variant(tmp_path, family_checkpoint):
    def changed(**keys):
        source = shutil.copytree(family_checkpoint("qwen4_exp_text"), tmp_path / "variant")
        edit_json(source / "config.json", **keys)
        return source

    return changed


@pytest.mark.parametrize("reference", [NumpyBackend, TorchBackend])
def test_groups_and_ended_ngrams_are_computed_as_in_transformers_in_any_chunks(variant, reference):
    model = open_model(variant(indexer_compress_ratio=4, indexer_budget=8))
    end = json.loads((model.path / "config.json").read_text())["eos_token_id"]
    token_ids = [*TOKEN_IDS[:4], end, *TOKEN_IDS[4:12], end, end, *TOKEN_IDS[12:]]
    expected, backend = TransformersBackend(model).logits(token_ids), reference(model)
    edges = [0, 1, 5, 6, 15, len(token_ids)]
    chunks = [backend.logits(token_ids[start:stop], start=start) for start, stop in pairwise(edges)]
    np.testing.assert_allclose(np.concatenate(chunks), expected, atol=5e-5)
    np.testing.assert_allclose(backend.logits(token_ids), expected, atol=5e-5)


def test_llama_cpp_is_blamed_for_selecting_part_of_another_group(tmp_path, pairs, ids_file):
    result = api.verify(pairs / "qwen4-groups.gguf", source=pairs / "qwen4-groups", prompts=ids_file)
    assert places(result) == [("engine", "sliding_window", "blk.0.selection")]
    assert "up to 3 more" in result.findings[0].detail
    within = write_jsonl(tmp_path / "short.jsonl", {"token_ids": TOKEN_IDS[:15]})
    assert api.verify(pairs / "qwen4-groups.gguf", source=pairs / "qwen4-groups", prompts=within).verdict == "pass"


def test_a_file_that_turns_the_indexer_off_is_blamed_once_and_mended(tmp_path, pairs, ids_file):
    path = rewrite_gguf(pairs / "qwen4-groups.gguf", tmp_path / "m.gguf", NO_INDEXER)
    result = api.verify(path, source=pairs / "qwen4-groups", prompts=ids_file)
    assert places(result) == [("file", "sliding_window", "blk.0.index_k")]
    assert keys_of(result.findings[0].remedy) == {"qwen4exp.attention.compress_ratios": [4, 0]}


def test_an_indexer_whose_budget_holds_the_context_may_be_off(variant, verify_own):
    assert verify_own(variant(indexer_compress_ratio=4, indexer_budget=96), NO_INDEXER).verdict == "pass"


def test_llama_cpp_is_blamed_for_its_sigmoid_gate(pairs, tmp_path, ids_file):
    source = shutil.copytree(pairs / "qwen4_exp_text", tmp_path / "silu")
    edit_json(source / "config.json", output_gate_type=None)
    result = api.verify(pairs / "qwen4_exp_text.gguf", source=source, engine="none", prompts=ids_file)
    assert places(result) == [("engine", "activation", "blk.1.context")]


def test_the_hash_is_written_as_llama_cpps_converter_writes_it(tmp_path, pairs):
    api.convert(pairs / "qwen4_exp_text", tmp_path / "m.gguf")
    ours, theirs = (read_gguf(path).fields for path in (tmp_path / "m.gguf", pairs / "qwen4_exp_text.gguf"))
    keys = [key for key in theirs if ".ple." in key]
    assert len(keys) == 8
    assert [ours[key] for key in keys] == [theirs[key] for key in keys]
