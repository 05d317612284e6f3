import gguf
import numpy as np
import pytest
import torch

from logitproof.formats import blocks


@pytest.mark.parametrize("type_name", [*blocks._UNPACKERS, "F16", "BF16", "IQ3_S", "TQ2_0"])
def test_random_bytes_unpack_to_ggufs_bits(monkeypatch, type_name, device_name):
    monkeypatch.setitem(blocks._CHUNK_WEIGHTS, device_name, 2**14)
    kind = gguf.GGMLQuantizationType[type_name]
    raw = np.random.default_rng(0).integers(256, size=(301, 3 * gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(raw, kind)
    found = blocks.unpack(torch.from_numpy(raw).to(device_name), type_name).cpu().numpy()
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(~np.isnan(found), numbers)
    np.testing.assert_array_equal(found.view(np.uint32)[numbers], expected.view(np.uint32)[numbers])
