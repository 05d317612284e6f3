import numpy as np
import pytest
import torch

from logitproof.errors import InputError, UnsupportedError
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from tests.packers import SIZES, as_gptq, by_compressed_tensors, by_mlx, edit_quantization, rewrite
from tests.tiny import quick_only, write_checkpoint

DOWN = "model.layers.1.mlp.down_proj"
MLX = {
    **{f"{bits} bits": {"q_bits": bits} for bits in (2, 3, 4, 5, 6, 8)},
    "groups of 64": {"q_group_size": 64},
    "groups of 128": {"q_group_size": 128},
    "mixed": {"quant_predicate": lambda path, _: {"bits": 8, "group_size": 64} if "down" in path else "up" not in path},
    **{mode: {"q_mode": mode, "q_group_size": None} for mode in ("mxfp4", "mxfp8", "nvfp4")},
}
GROUPS = {"strategy": "group", "group_size": 32}
COMPRESSED = {
    "4 bits": {"num_bits": 4, **GROUPS},
    **{f"{bits} bits with zeros": {"num_bits": bits, "symmetric": False, **GROUPS} for bits in (2, 3, 4, 6, 8)},
    "by row": {"num_bits": 4, "strategy": "channel", "symmetric": False},
    "fp8 blocks": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [32, 32]},
    **{name: name for name in ("W8A8", "FP8", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16", "MXFP8A16")},
}


@pytest.fixture(scope="module")
def source(made_once):
    return made_once("packable/source", lambda path: write_checkpoint(path, **SIZES))


def assert_decodes_to(folder, values, rtol=0.0, atol=0.0):
    tensors = read_checkpoint_tensors(folder)
    assert {name for name, each in tensors.items() if each.is_packed} == values.keys() != set()
    for name, wanted in values.items():
        np.testing.assert_allclose(tensors[name].rows(), wanted, rtol, atol)
        # Any rows can be read alone.
        rows = np.array([9, 2, 11, 3])
        np.testing.assert_array_equal(tensors[name].part(13, 12).rows(rows), tensors[name].rows()[13 + rows])


@pytest.mark.slow
@pytest.mark.parametrize("case", MLX)
def test_mlx_is_read_as_mlx_reads_it(tmp_path, source, case):
    assert_decodes_to(tmp_path / "m", by_mlx(source, tmp_path / "m", **MLX[case]), atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors_is_read_as_its_library_reads_it(tmp_path, source, case):
    # It rounds what it decodes to bfloat16, and an NVFP4 scale before that.
    rtol = 2.0**-8 * (2 if case == "NVFP4A16" else 1)
    assert_decodes_to(tmp_path / "m", by_compressed_tensors(source, tmp_path / "m", COMPRESSED[case]), rtol)


@pytest.mark.slow
def test_modelopt_multiplies_by_the_global_scale_and_by_each_inputs_own(tmp_path, source):
    values = by_compressed_tensors(source, folder := tmp_path / "m", "NVFP4A16")

    def respell(tensors):
        for name in values:
            tensors[name] = tensors.pop(f"{name}_packed")
            tensors[f"{name}_scale_2"] = 1 / tensors.pop(f"{name}_global_scale").reshape(())
        tensors[f"{DOWN}.pre_quant_scale"], tensors[f"{DOWN}.input_scale"] = torch.arange(128.0), torch.ones(())

    edit_quantization(rewrite(folder, respell), quant_method="modelopt")
    assert_decodes_to(folder, values | {f"{DOWN}.weight": values[f"{DOWN}.weight"] * np.arange(128)}, 2.0**-7)


LAYOUTS = [(4, "gemm"), *((bits, layout) for bits in (2, 3, 4, 8) for layout in ("gptq", "gptq_v2"))]


@pytest.mark.parametrize(("bits", "layout"), quick_only(LAYOUTS, (4, "gemm"), (3, "gptq"), (4, "gptq")))
def test_gptq_and_awq_are_read(tmp_path, bits, layout):
    # A group with no negative weight has a zero of 0, from which the older layout cannot take 1.
    source = write_checkpoint(tmp_path / "source", change=lambda each: each[f"{DOWN}.weight"][13:17].abs_(), **SIZES)
    assert_decodes_to(tmp_path / "m", as_gptq(source, tmp_path / "m", bits, layout, reordered=layout != "gemm"), 1e-7)


@pytest.mark.slow
def test_mlx_lm_reads_our_tests_awq_as_we_do(tmp_path, source):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    values = as_gptq(source, tmp_path / "m", layout="gemm")
    layer = load_model(tmp_path / "m")[0].layers[1].mlp.down_proj
    decoded = mx.dequantize(layer.weight, layer.scales, layer.biases, group_size=32, bits=4)
    np.testing.assert_allclose(np.array(decoded), values[f"{DOWN}.weight"], atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"checkpoint_format": "marlin"}, "GPTQ's layout 'marlin'"),
        ({"checkpoint_format": "gptq_p"}, "GPTQ's layout 'gptq_p'"),
        ({"quant_method": "awq", "checkpoint_format": "gemv"}, "AWQ's layout 'gemv'"),
        ({"quant_method": "auto-round"}, "the method 'auto-round'"),
        ({"rotation": "hadamard"}, "its rotation"),
        ({"quant_method": "compressed-tensors", "config_groups": {"all": {"format": "lut-b"}}}, "format 'lut-b'"),
    ],
)
def test_another_layout_is_refused_by_name(tmp_path, source, changes, named):
    as_gptq(source, tmp_path / "m")
    edit_quantization(tmp_path / "m", **changes)
    with pytest.raises(UnsupportedError, match=named):
        read_checkpoint_tensors(tmp_path / "m")


def test_bytes_with_scales_that_we_do_not_know_are_not_taken_for_numbers(tmp_path):
    def as_bitsandbytes(tensors):
        tensors[f"{DOWN}.weight"], tensors[f"{DOWN}.SCB"] = torch.ones(64, 96, dtype=torch.int8), torch.ones(64)

    folder = write_checkpoint(tmp_path / "m", quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(UnsupportedError, match="the method 'bitsandbytes'"):
        read_checkpoint_tensors(rewrite(folder, as_bitsandbytes))


def test_groups_that_contradict_the_scales_are_refused(tmp_path, source):
    as_gptq(source, folder := tmp_path / "m")
    rewrite(folder, lambda tensors: tensors[f"{DOWN}.g_idx"].add_(1))
    with pytest.raises(InputError, match="names a group that has no scale"):
        read_checkpoint_tensors(folder)[f"{DOWN}.weight"].rows()
    edit_quantization(folder, group_size=16)
    with pytest.raises(InputError, match="does not fit the bits and the group size"):
        read_checkpoint_tensors(folder)
