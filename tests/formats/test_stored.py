import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType

from logitproof.compare.tolerance import weight_profile
from logitproof.errors import InputError
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.gguf_writer import PendingTensor, typed, write_gguf

DECODABLE = [GGMLQuantizationType.F32, GGMLQuantizationType.F16, *gguf.quants._type_traits]


def random_tensor(path, kind):
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    raw = np.random.default_rng(0).integers(0, 256, (5, 512 // block * block_bytes), np.uint8)
    write_gguf(path, {"general.architecture": typed("x")}, [PendingTensor("t", kind.name, (5, 512), raw.copy)])
    return read_gguf(path).tensors["t"]


@pytest.mark.parametrize("kind", DECODABLE, ids=lambda kind: kind.name)
def test_every_type_that_gguf_decodes_is_read_alike_and_has_a_tolerance(tmp_path, kind):
    tensor = random_tensor(tmp_path / "t.gguf", kind)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(gguf.GGUFReader(tensor.path).tensors[0].data, kind)
    tensor.require_decodable()
    np.testing.assert_array_equal(tensor.rows(), expected)
    np.testing.assert_array_equal(tensor.rows(np.array([3, 1])), expected[[3, 1]])
    assert weight_profile(kind.name, importance=False)[0].startswith(kind.name)


def test_an_integer_tensor_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="type I32"):
        random_tensor(tmp_path / "t.gguf", GGMLQuantizationType.I32).require_decodable()
