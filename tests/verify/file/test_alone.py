import re

import numpy as np
import pytest
from gguf import GGUFValue, GGUFValueType

from examples.leave_qk_in_source_order import leave_qk_in_source_order
from logitproof import api
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.gguf_writer import PendingTensor, write_gguf
from tests.tiny import places, rewrite_gguf, warned, woven

METADATA = [("file", "metadata", None)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "tensors"),
    [
        ({"{}.attention.head_count_kv": [2, 2, 2]}, {}),
        ({"{}.block_count": 3}, {}),
        ({"{}.block_count": None}, {}),
        ({"{}.feed_forward_length": 128}, {}),
        ({"{}.attention.layer_norm_rms_epsilon": None}, {}),
        ({}, {"blk.1.ffn_up.weight": None}),
        ({}, {"blk.0.no_such_tensor.weight": np.ones(4)}),
    ],
)
@pytest.mark.parametrize("architecture", ["llama", "granite"])
def test_a_file_that_contradicts_itself_is_at_fault(
    tmp_path, converted, granite, ids_file, architecture, keys, tensors
):
    keys = {key.format(architecture): value for key, value in keys.items()}
    path = rewrite_gguf(converted() if architecture == "llama" else granite[1], tmp_path / "m.gguf", keys, tensors)
    assert places(api.verify(path, prompts=ids_file)) == METADATA
    assert api.verify(path, prompts=ids_file, allow="metadata").verdict == "inconclusive"


def test_a_key_of_a_type_that_llama_cpp_refuses_is_mended_by_the_type_named(tmp_path, checkpoint, converted, ids_file):
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", {"llama.block_count": GGUFValue(2, GGUFValueType.INT32)})
    result = api.verify(path, source=checkpoint, prompts=ids_file)
    assert places(result) == METADATA
    key, kind = re.match(r"Store (\S+) as (\w+)", result.findings[0].remedy).groups()
    again = rewrite_gguf(path, tmp_path / "mended.gguf", {key: GGUFValue(2, GGUFValueType[kind.upper()])})
    assert api.verify(again, source=checkpoint, prompts=ids_file).verdict == "pass"


def test_a_retired_type_is_compared_and_named(tmp_path, checkpoint, converted, ids_file):
    file, name = read_gguf(converted("q4_0")), "blk.0.ffn_up.weight"
    tensors = {key: PendingTensor(key, each.type, each.shape, each.raw) for key, each in file.tensors.items()}
    tensors[name] = PendingTensor(
        name, "Q4_0_4_8", (96, 64), woven(file.tensors[name].raw().reshape(96, 2, 18), "Q4_0_4_8").copy
    )
    write_gguf(tmp_path / "m.gguf", file.fields, list(tensors.values()))
    result = api.verify(tmp_path / "m.gguf", source=checkpoint, prompts=ids_file)
    assert (places(result), result.metrics["file.tensors_differing"]) == (METADATA, 0)
    kind = re.match(r"Quantize again as (\w+)", result.findings[0].remedy)[1]
    assert api.verify(converted(kind.lower()), source=checkpoint, prompts=ids_file).verdict == "pass"


@pytest.mark.parametrize("architecture", ["llama", "granite"])
def test_a_tensor_of_zeros_is_a_warning(tmp_path, converted, granite, ids_file, architecture):
    zeros = {"blk.1.ffn_up.weight": np.zeros_like, "blk.0.attn_q.bias": np.zeros(64)}
    path = rewrite_gguf(converted() if architecture == "llama" else granite[1], tmp_path / "m.gguf", tensors=zeros)
    result = api.verify(path, prompts=ids_file)
    assert (result.findings, [each.layer for each in result.warnings if each.cause == "tensor_corrupt"]) == ([], [1])


@pytest.mark.slow
def test_a_broken_published_model_has_an_implausible_perplexity(tmp_path, ids_file):
    api.convert("smollm2-135m", sound := tmp_path / "sound.gguf", type="q8_0")
    leave_qk_in_source_order(sound, broken := tmp_path / "broken.gguf")
    results = [api.verify(path, prompts=ids_file) for path in (sound, broken)]
    assert [(each.verdict, warned(each)) for each in results] == [("pass", []), ("pass", [("file", "unknown")])]
    assert "perplexity" in results[1].warnings[0].detail
