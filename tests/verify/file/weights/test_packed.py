import shutil

import pytest
import torch
import transformers

from logitproof import api
from logitproof.check import Context
from logitproof.engines.registry import PlainSettings
from logitproof.errors import InputError
from logitproof.model.opening import open_subject
from logitproof.verify.checks import VerifyCheck
from tests.headlines import verdicts
from tests.packers import (
    SIZES,
    as_gptq,
    by_compressed_tensors,
    by_mlx,
    changed_copy,
    edit_quantization,
    fold_channel_scales,
)
from tests.tiny import TEMPLATE, edit_json, places, quick_only, write_checkpoint

UP, GATE = (f"model.layers.1.mlp.{role}_proj" for role in ("up", "gate"))
ZEROS = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 32}


def as_awq(source, out, **options):
    return as_gptq(changed_copy(source, out.with_name("folded"), fold_channel_scales), out, layout="gemm", **options)


PACKERS = {
    "mlx": by_mlx,
    **{f"mlx {bits}": lambda source, out, bits=bits: by_mlx(source, out, q_bits=bits) for bits in (2, 3, 8)},
    **{
        f"mlx {mode}": lambda source, out, mode=mode: by_mlx(source, out, q_mode=mode, q_group_size=None)
        for mode in ("mxfp4", "mxfp8", "nvfp4")
    },
    "compressed": lambda source, out: by_compressed_tensors(source, out, ZEROS),
    **{
        name: lambda source, out, name=name: by_compressed_tensors(source, out, name)
        for name in ("W8A8", "FP8", "NVFP4A16", "MXFP4A16")
    },
    "gptq": as_gptq,
    "gptq with feedback": lambda source, out: as_gptq(source, out, feedback=True),
    "gptq reordered": lambda source, out: as_gptq(source, out, layout="gptq_v2", reordered=True, feedback=True),
    "gptq in 2 bits": lambda source, out: as_gptq(source, out, 2, feedback=True),
    "awq": as_awq,
}


@pytest.fixture(scope="module")
def source(made_once):
    sizes = SIZES | {"num_key_value_heads": 4, "attention_bias": True}
    return made_once("packed/source", lambda path: write_checkpoint(path, **sizes))


@pytest.fixture(scope="module")
def packed(made_once, source):
    return lambda packer: made_once(f"packed/{packer}", lambda path: PACKERS[packer](source, path))


@pytest.fixture
def verify(source, ids_file):
    """Runs the check without writing its reports, which would take longer than it does."""

    def run(folder, source=source, **options):
        check = VerifyCheck(prompts=str(ids_file), **options)
        return check.run(Context(open_subject("m", folder, source, check.admits), PlainSettings(name="none"), "f32"))

    return run


def causes(result):
    return [(each.blame, each.cause) for each in result.findings]


@pytest.mark.parametrize("packer", quick_only(list(PACKERS), "gptq with feedback", "awq"))
def test_an_honest_checkpoint_passes_with_its_kl(packed, verify, packer):
    result = verify(packed(packer))
    assert (result.verdict, result.warnings) == ("pass", [])
    assert result.metrics["file.mean_kl"] > 0
    said = " ".join(result.summary)
    assert ("error feedback" in said, "channel scales" in said) == (packer.startswith("gptq "), packer == "awq")


def test_weights_that_were_clipped_before_rounding_pass(tmp_path, source, verify):
    def clip(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            groups = tensors[name].view(-1, 32)
            groups.copy_(groups.clamp(-(most := 0.8 * groups.abs().amax(1, keepdim=True)), most))

    as_gptq(changed_copy(source, tmp_path / "clipped", clip), tmp_path / "m", layout="gemm")
    assert verify(tmp_path / "m").verdict == "pass"


@pytest.mark.slow
def test_four_bits_in_whole_bytes_pass_and_the_activations_are_not_claimed(tmp_path, verify):
    source = write_checkpoint(tmp_path / "source", hidden_size=128, intermediate_size=128)
    by_compressed_tensors(source, tmp_path / "m", "W4A8")
    result = verify(tmp_path / "m", source)
    assert result.verdict == "pass"
    assert any("rounding of activations" in each for each in result.not_checked)


def updated(size, rank):
    def change(tensors):
        generator = torch.Generator().manual_seed(1)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            left, right = (torch.randn(each, rank, generator=generator) for each in tensors[name].shape)
            tensors[name] = (tensors[name] + 0.1 * size * left @ right.T / rank**0.5).bfloat16()

    return change


@pytest.mark.slow
@pytest.mark.parametrize(("size", "rank"), [(0.02, 16), (0.15, 1)])
@pytest.mark.parametrize("packer", ["mlx", "NVFP4A16", "gptq with feedback", "gptq reordered", "awq"])
def test_a_checkpoint_does_not_pass_against_a_fine_tune(tmp_path, source, packed, verify, packer, size, rank):
    assert verify(packed(packer), changed_copy(source, tmp_path / "tuned", updated(size, rank))).verdict != "pass"


@pytest.mark.slow
def test_rounding_that_is_optimized_in_another_way_must_be_allowed(tmp_path, source, verify):
    as_gptq(changed_copy(source, tmp_path / "tuned", updated(0.05, 32)), tmp_path / "m")
    assert verify(tmp_path / "m").verdict == "inconclusive"
    assert verify(tmp_path / "m", allow="optimized_rounding").verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize("packer", ["mlx", "awq"])
def test_another_model_is_refused(tmp_path, packed, verify, packer):
    other = write_checkpoint(tmp_path / "other", seed=1, num_key_value_heads=4, attention_bias=True, **SIZES)
    with pytest.raises(InputError, match="is another model"):
        verify(packed(packer), other)


def nibbles_exchanged(key):
    def change(tensors):
        packed = tensors[f"{UP}.{key}"].view(torch.uint8)
        packed.copy_(packed << 4 | packed >> 4)

    return change


def exchanged(tensors):
    for name in [name for name in tensors if name.startswith(UP)]:
        other = name.replace(UP, GATE)
        tensors[name], tensors[other] = tensors[other], tensors[name]


def scaled(key, factor, index=()):
    return lambda tensors: tensors[f"{UP}.{key}"][index].mul_(factor)


def norm_plus_one(tensors):
    tensors["model.layers.1.post_attention_layernorm.weight"] += 1


FAULTS = [
    ("mlx", nibbles_exchanged("weight"), "block_layout"),
    ("mlx", lambda tensors: tensors[f"{UP}.biases"].add_(tensors[f"{UP}.scales"]), "block_layout"),
    ("mlx 8", lambda tensors: tensors[f"{UP}.biases"].add_(tensors[f"{UP}.scales"]), "block_layout"),
    ("mlx", scaled("scales", 1.25, (5, 1)), "tensor_corrupt"),
    ("mlx", scaled("scales", torch.nan, (5, 1)), "nonfinite"),
    ("mlx", exchanged, "tensor_swapped"),
    ("mlx mxfp4", lambda tensors: tensors[f"{UP}.scales"].add_(1), "tensor_scaled"),
    ("compressed", nibbles_exchanged("weight_packed"), "block_layout"),
    ("compressed", lambda tensors: tensors[f"{UP}.weight_zero_point"].sub_(0x11111111), "block_layout"),
    ("compressed", scaled("weight_scale", 1.03), "tensor_scaled"),
    ("compressed", scaled("weight_scale", 0, (5, 1)), "tensor_corrupt"),
    ("NVFP4A16", nibbles_exchanged("weight_packed"), "block_layout"),
    ("FP8", scaled("weight_scale", 2), "tensor_scaled"),
    ("gptq", lambda tensors: tensors[f"{UP}.qzeros"][1, 2].add_(1), "tensor_corrupt"),
    ("gptq", scaled("qweight", 0, 3), "tensor_corrupt"),
    ("gptq with feedback", nibbles_exchanged("qweight"), "block_layout"),
    ("gptq with feedback", scaled("scales", 1.05), "tensor_scaled"),
    ("gptq with feedback", scaled("scales", 3, (1, 5)), "tensor_corrupt"),
    ("gptq with feedback", lambda tensors: tensors[f"{UP}.qzeros"][:, 2].add_(1), "tensor_corrupt"),
    ("gptq in 2 bits", lambda tensors: tensors[f"{UP}.qweight"][:, 5].fill_(0x66666666), "tensor_corrupt"),
    ("gptq reordered", lambda tensors: tensors[f"{UP}.g_idx"].copy_(torch.arange(64) // 32), "unknown"),
    ("awq", lambda tensors: tensors[f"{UP}.qzeros"].add_(0x11111111), "block_layout"),
    ("awq", lambda tensors: tensors[f"{UP}.qweight"][3, 2].bitwise_not_(), "tensor_corrupt"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("packer", "change", "cause"), FAULTS)
def test_a_fault_is_named_at_its_tensor(tmp_path, packed, verify, packer, change, cause):
    result = verify(changed_copy(packed(packer), tmp_path / "m", change))
    assert places(result) == [("file", cause, "blk.1.gate" if change is exchanged else "blk.1.up")]
    assert "model.layers.1.mlp" in result.findings[0].detail
    assert "GGUF" not in result.findings[0].remedy


def test_a_fold_does_not_absorb_a_wrong_scale(tmp_path, packed, verify):
    result = verify(changed_copy(packed("awq"), tmp_path / "m", scaled("scales", 1.04)))
    assert set(causes(result)) == {("file", "tensor_scaled")}


def test_a_changed_norm_is_not_taken_for_a_fold(tmp_path, packed, verify):
    result = verify(changed_copy(packed("gptq"), tmp_path / "m", norm_plus_one))
    assert places(result) == [("file", "norm_offset", "blk.1.ffn_norm")]


@pytest.mark.slow
@pytest.mark.parametrize("packer", ["gptq", "gptq with feedback"])
def test_the_wrong_checkpoint_format_puts_every_zero_off_by_one(tmp_path, packed, verify, packer):
    edit_quantization(folder := shutil.copytree(packed(packer), tmp_path / "m"), checkpoint_format="gptq_v2")
    assert causes(result := verify(folder)) == [("file", "block_layout")]
    assert "zero points are off by 1" in result.findings[0].detail


@pytest.mark.slow
@pytest.mark.parametrize("pack", [as_awq, lambda *paths, **options: as_gptq(*paths, layout="gemm", **options)])
def test_awq_packed_in_plain_order_is_a_wrong_layout(tmp_path, source, verify, pack):
    pack(source, tmp_path / "m", awq_order=list(range(8)))
    assert causes(verify(tmp_path / "m")) == [("file", "block_layout")]


@pytest.mark.slow
def test_global_scales_must_be_equal_where_engines_fuse(tmp_path, source, verify, ids_file):
    by_compressed_tensors(source, tmp_path / "m", "NVFP4A16", fused_scales=False)
    assert causes(verify(tmp_path / "m")) == [("file", "tensor_scaled")]
    assert causes(api.verify(tmp_path / "m", engine="numpy", prompts=ids_file)) == [("file", "tensor_scaled")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("config.json", {"rope_theta": 10000.0}, "rope_base"),
        ("tokenizer_config.json", {"eos_token": "<note>"}, "eos"),
        ("tokenizer_config.json", {"chat_template": TEMPLATE.replace("\n", " ")}, "chat_template"),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "normalization"),
    ],
)
def test_the_other_files_are_compared_too(tmp_path, packed, verify, name, changes, cause):
    edit_json(shutil.copytree(packed("gptq"), tmp_path / "m") / name, **changes)
    assert causes(verify(tmp_path / "m")) == [("file", cause)]


@pytest.mark.slow
def test_a_family_without_steps_is_judged_by_name(tmp_path, packed, verify):
    for packer in ("mlx", "gptq with feedback", "awq"):
        result = verify(packed(packer), reference="transformers")
        assert (result.verdict, result.metrics["file.mean_kl"] > 0) == ("pass", True)
    folder = changed_copy(packed("mlx"), tmp_path / "m", nibbles_exchanged("weight"))
    edit_json(folder / "config.json", rms_norm_eps=1e-3)
    assert {cause for _, cause in causes(verify(folder, reference="transformers"))} == {"block_layout", "metadata"}


@pytest.mark.slow
def test_a_lost_head_is_found_under_any_name(tmp_path, verify):
    sizes = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    network = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**sizes, num_hidden_layers=1))
    network.save_pretrained(source := tmp_path / "source")
    network.config.tie_word_embeddings = True
    network.tie_weights()
    network.save_pretrained(tmp_path / "tied")
    assert verify(tmp_path / "tied", source, reference="transformers").verdict == "fail"


def test_a_config_that_contradicts_the_packing_is_no_pass(tmp_path, packed, verify):
    edit_quantization(folder := shutil.copytree(packed("gptq reordered"), tmp_path / "m"), desc_act=False)
    assert causes(verify(folder)) == [("file", "metadata")]
    edit_quantization(folder, bits=8)
    with pytest.raises(InputError, match=r"has 4 bits, and config\.json says 8"):
        verify(folder)


def test_a_context_too_short_to_compare_is_inconclusive(tmp_path, source, packed):
    edit_json(shutil.copytree(packed("gptq"), tmp_path / "m") / "config.json", max_position_embeddings=8)
    assert "Positions from 8 on" in api.verify(tmp_path / "m", source=source).inconclusive_because


@pytest.mark.slow
def test_a_packed_checkpoint_serves_wherever_a_checkpoint_does(tmp_path, source, packed, ids_file):
    api.convert(folder := packed("gptq reordered"), tmp_path / "m.gguf", type="q8_0")
    assert verdicts(api.verify(tmp_path / "m.gguf", source=folder, prompts=ids_file)) == "engine: pass; file: pass"
    assert api.ablate(folder, prompts=ids_file).metrics
    for engine, verdict in {"llamacpp": "not checked", "torch": "pass", "transformers": "pass"}.items():
        result = api.verify(folder, source=source, engine=engine, prompts=ids_file)
        assert verdicts(result) == f"engine: {verdict}; file: pass"
