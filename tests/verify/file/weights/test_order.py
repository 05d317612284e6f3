import ctypes
from functools import cache

import numpy as np
import pytest
import torch

from logitproof import api
from logitproof.formats.conf import read_conf
from logitproof.formats.decoding import decode
from logitproof.formats.tensor_types import TYPE_BY_NAME
from logitproof.verify.file.weights.order import count_reversals, judge_order, keeps_order
from tests.tiny import as_architecture, assigned, places, rewrite_gguf, write_checkpoint

ORDERED_TYPES = [each for each in read_conf("tolerance", "weights") if "+" not in each and keeps_order(each)]
RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(0, 0.02, (512, 256)).astype(np.float32)
IMPORTANCES = [None, RANDOM.lognormal(0, 2, 256).astype(np.float32), (RANDOM.random(256) < 0.1).astype(np.float32)]


def update(values, size=0.01):
    """Returns a matrix of rank 16 whose length is that share of the length of `values`."""
    random = np.random.default_rng(1)
    product = random.normal(size=(len(values), 16)) @ random.normal(size=(16, values.shape[1]))
    return product * size * np.linalg.norm(values) / np.linalg.norm(product)


def fine_tune(weights):
    for name in [each for each in weights if "v_proj" in each]:
        weights[name] += torch.tensor(update(weights[name].numpy(), 0.03))


@cache
def ggml():
    from logitproof.engines.llamacpp.library import ggml as library

    library.ggml_quantize_chunk.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p] * 2,
        *[ctypes.c_int64] * 3,
        ctypes.c_void_p,
    ]
    return library


def reversals(source, quantized_from, type_name, importance=None):
    kind, rows = TYPE_BY_NAME[type_name], np.ascontiguousarray(quantized_from, np.float32)
    raw = np.empty((len(rows), rows.shape[1] // kind.block * kind.block_bytes), np.uint8)
    weights = None if importance is None else importance.ctypes.data
    ggml().ggml_quantize_chunk(kind.number, rows.ctypes.data, raw.ctypes.data, 0, *rows.shape, weights)
    return count_reversals(source, decode(raw, type_name), type_name, source.size, np.zeros(len(source), np.float32))


@pytest.mark.parametrize(
    "type_name", [pytest.param(each, marks=pytest.mark.slow) if each == "IQ2_S" else each for each in ORDERED_TYPES]
)
def test_ggml_reverses_no_pair_and_an_update_does(type_name):
    rows = ROWS[:64] if type_name in ("IQ3_S", "IQ2_S") else ROWS
    narrow = [torch.tensor(rows).to(each).float().numpy() for each in (torch.float16, torch.bfloat16)]
    honest = [reversals(rows, rows, type_name, each) for each in IMPORTANCES]
    honest += [reversals(*pair, type_name) for each in narrow for pair in ((rows, each), (each, rows))]
    assert honest == [0] * 7
    assert reversals((rows + update(rows, 0.03)).astype(np.float32), rows, type_name) > 0


def test_a_large_matrix_is_sampled_and_a_tie_within_the_slack_has_no_order():
    source, slack = np.tile(np.arange(16, dtype=np.float32), (1, 30)), np.zeros(1, np.float32)
    stored = source.reshape(-1, 16)[:, [1, 0, *range(2, 16)]].reshape(source.shape)
    assert [count_reversals(source, stored, "Q8_0", size, slack) for size in (480, 3 * 2**20)] == [30, 10]
    assert count_reversals(source, stored, "Q8_0", 480, slack + 1) == 0


def test_a_file_of_codebook_types_alone_cannot_pass():
    alone, mixed = (judge_order({}, types) for types in ({"IQ3_XXS", "F32"}, {"IQ3_XXS", "Q4_K"}))
    assert (alone.complete, mixed.complete, "IQ3_XXS" in mixed.not_checked[0]) == (False, True, True)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The checkpoint of all tests with a small update. It is in float32, and has its conversion beside it."""

    def change(weights):
        weights |= {name: each.bfloat16().double() for name, each in weights.items()}
        fine_tune(weights)

    folder = write_checkpoint(tmp_path_factory.mktemp("tuned") / "source", dtype=torch.float32, change=change)
    api.convert(folder, folder.with_suffix(".gguf"), type="f32")
    return folder


@pytest.mark.parametrize("source_kind", ["checkpoint", "parent", "parent of another family"])
def test_a_base_does_not_pass_as_its_fine_tune(tmp_path, converted, tuned, ids_file, source_kind):
    file, source = converted("q4_0"), tuned if source_kind == "checkpoint" else tuned.with_suffix(".gguf")
    if source_kind == "parent of another family":
        file, source = (as_architecture(each, tmp_path / each.name, "other") for each in (file, source))
    doubted, allowed = (
        api.verify(file, source=source, engine="none", prompts=ids_file, allow=each)
        for each in ((), "optimized_rounding")
    )
    assert (doubted.verdict, allowed.verdict, allowed.exit_code) == ("inconclusive", "pass", 0)
    reason = doubted.as_dict()["inconclusive_because"]
    assert all(words in reason for words in ("In 2 of its matrices", "fine-tune", "--allow optimized_rounding"))


@pytest.mark.slow
def test_rows_beyond_rounding_are_not_called_damage_if_the_others_are_out_of_order(
    tmp_path, tuned, converted, ids_file
):
    path = rewrite_gguf(converted("q4_0"), tmp_path / "m.gguf", tensors={"blk.0.ffn_up.weight": assigned(3, 0)})
    parent = rewrite_gguf(
        converted(), tmp_path / "p.gguf", tensors={"blk.0.ffn_up.weight": lambda x: x + update(x, 0.06)}
    )
    damaged, other = (api.verify(path, source=each, engine="none", prompts=ids_file) for each in (converted(), parent))
    assert [each.cause for each in damaged.findings + other.findings] == ["tensor_corrupt", "unknown"]
    assert "base of a fine-tune" in other.findings[0].detail


@pytest.mark.slow
def test_the_order_is_tested_in_a_family_without_a_reference(monkeypatch, converted, checkpoint, tuned, ids_file):
    file = converted("q4_0")
    monkeypatch.setattr("logitproof.model.model.FAMILIES", [])
    results = [api.verify(file, source=each, engine="none", prompts=ids_file) for each in (checkpoint, tuned)]
    assert ["reverse of the source's order" in str(each.not_checked) for each in results] == [False, True]


@pytest.mark.parametrize(("steps", "found"), [(1, []), (8, [("file", "tensor_corrupt", "blk.0.v")])])
def test_a_float32_merge_may_differ_in_the_last_bit_of_its_largest_weights(tmp_path, tuned, ids_file, steps, found):
    def merged_elsewhere(values):
        values[3, 5] += steps * np.spacing(np.abs(values[3]).max())
        return values

    tensors = {"blk.0.attn_v.weight": merged_elsewhere}
    path = rewrite_gguf(tuned.with_suffix(".gguf"), tmp_path / "m.gguf", tensors=tensors)
    result = api.verify(path, source=tuned, engine="none", prompts=ids_file)
    assert (places(result), result.verdict) == (found, "fail" if found else "pass")
