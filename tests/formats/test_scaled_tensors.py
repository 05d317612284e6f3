import json

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from logitproof import api
from logitproof.errors import InputError
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from tests.headlines import verdicts
from tests.tiny import assigned, edit_json, places, rewrite_gguf, write_checkpoint

TILES = {
    "groups": ((1, 16), "_scale"),
    "blocks": ((32, 48), "_scale_inv"),
    "rows": ((1, 999), "_scale"),
    "whole": ((999, 999), "_scale"),
}


def as_fp8(folder, scheme, dtype=torch.float8_e4m3fn):
    """Rounds a checkpoint's matrices in place, and returns what they then stand for."""
    (rows, columns), ending = TILES[scheme]
    weights, meant = safetensors.torch.load_file(folder / "model.safetensors"), {}
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        values = weights[name].float()
        peaks = [[tile.abs().max() for tile in band.split(columns, 1)] for band in values.split(rows)]
        scales = torch.tensor(peaks) / 448
        spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(values), : values.shape[1]]
        weights[name], weights[name + ending] = (
            (values / spread).to(dtype),
            scales.reshape(()) if scheme == "whole" else scales,
        )
        weights[name.replace("weight", "input_scale")] = torch.ones(())
        meant[name] = weights[name].float() * spread
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    blocks = {"weight_block_size": [rows, columns]} if scheme == "blocks" else {"weights": {"group_size": 16}}
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", **blocks})
    return meant


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("scheme", TILES)
def test_fp8_is_read_as_pytorch_reads_it(tmp_path, scheme, dtype):
    meant = as_fp8(write_checkpoint(tmp_path / "m"), scheme, dtype)
    tensors = read_checkpoint_tensors(tmp_path / "m")
    assert len(tensors) == 21
    for name, values in meant.items():
        np.testing.assert_array_equal(tensors[name].rows(), values.numpy())


@pytest.mark.slow
def test_a_file_is_verified_against_an_fp8_checkpoint(tmp_path, converted, ids_file):
    as_fp8(source := write_checkpoint(tmp_path / "m"), "blocks")
    api.convert(source, path := tmp_path / "m.gguf", type="q8_0")
    assert verdicts(api.verify(path, source=source, prompts=ids_file)) == "engine: pass; file: pass"
    assert api.verify(source, engine="transformers", prompts=ids_file).verdict == "pass"
    damaged = rewrite_gguf(path, tmp_path / "damaged.gguf", tensors={"blk.1.ffn_up.weight": assigned(7, 0)})
    assert places(api.verify(damaged, source=source, prompts=ids_file)) == [("file", "tensor_corrupt", "blk.1.up")]
    # This file was made from the model before it was rounded to FP8.
    assert api.verify(converted("bf16"), source=source, prompts=ids_file).verdict == "inconclusive"


def test_scales_that_do_not_fit_the_config_are_refused(tmp_path):
    as_fp8(source := write_checkpoint(tmp_path / "m"), "blocks")
    edit_json(source / "config.json", quantization_config={"weight_block_size": [16, 16]})
    with pytest.raises(InputError, match="does not fit"):
        read_checkpoint_tensors(source)


def test_mxfp4_is_read_as_transformers_reads_it(tmp_path):
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(0, 256, (3, 8, 2, 16), generator=generator, dtype=torch.uint8)
    scales = torch.randint(120, 130, (3, 8, 2), generator=generator, dtype=torch.uint8)
    safetensors.torch.save_file({"down_blocks": blocks, "down_scales": scales}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "mxfp4"}}))
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    np.testing.assert_array_equal(read_checkpoint_tensors(tmp_path)["down"].rows(), expected.reshape(24, 64).numpy())
