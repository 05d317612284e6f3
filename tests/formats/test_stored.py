import ctypes

import gguf
import numpy as np
import psutil
import pytest
import torch
from gguf import GGMLQuantizationType

from logitproof.engines.llamacpp.library import ggml as library
from logitproof.formats.blocks import unpack
from logitproof.formats.decoding import decode
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.gguf_writer import PendingTensor, typed, write_gguf
from logitproof.formats.tensor_types import RETIRED_TYPES, TYPE_BY_NAME
from logitproof.verify.tolerances import weight_profile
from tests.tiny import woven

DECODABLE = [GGMLQuantizationType.F32, GGMLQuantizationType.F16, *gguf.quants._type_traits]


def random_tensor(path, kind):
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    raw = np.random.default_rng(0).integers(0, 256, (5, 512 // block * block_bytes), np.uint8)
    write_gguf(path, {"general.architecture": typed("x")}, [PendingTensor("t", kind.name, (5, 512), raw.copy)])
    return read_gguf(path).tensors["t"]


@pytest.mark.parametrize("type_name", ["F32", "F16", "BF16", "Q8_0"])
def test_decoded_values_do_not_hold_their_file_open(tmp_path, type_name):
    # macOS lets a process open 256 files, and a cache may keep thousands of weights.
    tensor = random_tensor(tmp_path / "t.gguf", GGMLQuantizationType[type_name])
    kept = [tensor.rows(), unpack(torch.from_numpy(tensor.raw()), type_name)]
    assert [each.shape for each in kept] == [(5, 512)] * 2
    assert str(tensor.path) not in [each.path for each in psutil.Process().open_files()]


@pytest.mark.parametrize("kind", DECODABLE, ids=lambda kind: kind.name)
def test_every_type_that_gguf_decodes_is_read_alike_and_has_a_tolerance(tmp_path, kind):
    tensor = random_tensor(tmp_path / "t.gguf", kind)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(gguf.GGUFReader(tensor.path).tensors[0].data, kind)
    np.testing.assert_array_equal(tensor.rows(), expected)
    np.testing.assert_array_equal(tensor.rows(np.array([3, 1])), expected[[3, 1]])
    assert weight_profile(kind.name, importance=False)[0].startswith(kind.name)


def test_whole_numbers_are_read_and_must_be_exact(tmp_path):
    tensor = random_tensor(tmp_path / "t.gguf", GGMLQuantizationType.I16)
    np.testing.assert_array_equal(tensor.rows(), gguf.GGUFReader(tensor.path).tensors[0].data)
    assert weight_profile("I16", importance=False)[1].block_limit == 0


@pytest.mark.parametrize("type_name", ["Q1_0", "Q2_0"])
def test_the_types_that_gguf_lacks_decode_as_in_ggml(type_name):
    kind, rows = TYPE_BY_NAME[type_name], np.random.default_rng(0).normal(size=(3, 256)).astype(np.float32)
    raw, expected = np.empty((3, 256 // kind.block * kind.block_bytes), np.uint8), np.empty_like(rows)
    count, pointers = ctypes.c_int64(rows.size), [ctypes.c_void_p(each.ctypes.data) for each in (rows, raw, expected)]
    getattr(library, f"quantize_row_{type_name.lower()}_ref")(*pointers[:2], count)
    getattr(library, f"dequantize_row_{type_name.lower()}")(*pointers[1:], count)
    np.testing.assert_array_equal(decode(raw, type_name), expected)
    assert weight_profile(type_name, importance=False)[0] == type_name


@pytest.mark.parametrize("type_name", RETIRED_TYPES)
def test_a_retired_type_is_read_as_the_type_that_it_was_woven_from(tmp_path, type_name):
    weave = RETIRED_TYPES[type_name]
    plain = np.random.default_rng(0).integers(0, 60, (16, 2, 18), np.uint8)
    path = tmp_path / "t.gguf"
    write_gguf(
        path,
        {"general.architecture": typed("x")},
        [PendingTensor("t", type_name, (16, 64), woven(plain, type_name).copy)],
    )
    tensor = read_gguf(path).tensors["t"]
    assert (tensor.type_on_disk, tensor.type) == (type_name, weave.plain_type)
    np.testing.assert_array_equal(
        tensor.rows(np.array([9, 2])), decode(plain.reshape(16, -1), weave.plain_type)[[9, 2]]
    )
