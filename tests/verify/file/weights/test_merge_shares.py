import shutil

import pytest
import torch

from logitproof import api
from tests.adapters import write_adapter, write_merged
from tests.tiny import assigned, edit_json, places, quick_only, rewrite_gguf, write_checkpoint


@pytest.fixture(scope="module")
def base(made_once):
    return made_once("merging/base", lambda path: write_checkpoint(path, hidden_size=256, intermediate_size=256))


@pytest.fixture(scope="module")
def adapter(made_once, base):
    """Its update is about a seventh of Q4_K's rounding."""
    return made_once("merging/adapter", lambda path: write_adapter(path, base, size=0.005))


@pytest.fixture
def verify(tmp_path, base, adapter, ids_file):
    def merged_and_verified(type_name, tensors=None, source=adapter, **options):
        api.convert(
            write_merged(tmp_path / "merged", source, base, **options), out := tmp_path / "m.gguf", type=type_name
        )
        out = rewrite_gguf(out, tmp_path / "changed.gguf", tensors=tensors) if tensors else out
        return api.verify(out, source=source, engine="none", prompts=ids_file)

    return merged_and_verified


HONEST = [
    *(("f32", "float32", False), ("bf16", "float32", False), ("q4_k_m", "float32", False)),
    *(("f32", "bfloat16", False), ("f16", "bfloat16", True), ("q8_0", "bfloat16", True), ("f16", "float16", False)),
]


@pytest.mark.parametrize(("type_name", "dtype", "safe_merge"), quick_only(HONEST, ("q8_0", "bfloat16", True)))
def test_pefts_merge_passes_in_any_precision(verify, type_name, dtype, safe_merge):
    result = verify(type_name, dtype=getattr(torch, dtype), safe_merge=safe_merge)
    assert (result.verdict, result.warnings) == ("pass", [])
    assert any(line.startswith("14 tensors hold") for line in result.summary)


FAULTS = [(name, *fault) for name in ("f32", "q4_k_m") for fault in ((0, "wrong_model"), (4, "tensor_scaled"))]


@pytest.mark.parametrize(("type_name", "alpha", "cause"), quick_only(FAULTS, ("q4_k_m", 0, "wrong_model")))
def test_a_forgotten_or_rescaled_merge_is_one_finding(verify, type_name, alpha, cause):
    result = verify(type_name, lora_alpha=alpha, dtype=torch.bfloat16)
    assert places(result) == [("file", cause, "blk.0.q")]
    assert "Also in 13 more tensors" in result.findings[0].detail
    assert "logitproof convert ADAPTER" in result.findings[0].remedy


@pytest.mark.slow
def test_only_the_tensors_with_another_share_are_blamed(verify):
    result = verify("q4_k_m", alpha_pattern={"up_proj": 0, "layers.1.self_attn.o_proj": 24})
    assert places(result) == [("file", "wrong_model", "blk.0.up"), ("file", "tensor_scaled", "blk.1.attn_out")]
    assert result.findings[0].detail.endswith("Also in blk.1.ffn_up.weight.")


@pytest.mark.slow
def test_other_faults_of_a_merged_tensor_keep_their_causes(verify):
    faults = {
        "blk.0.attn_q.weight": lambda values: values[::-1],
        "blk.0.ffn_up.weight": lambda values: 1.1 * values,
        "blk.1.attn_v.weight": assigned(3, 0),
        "blk.1.ffn_down.weight": assigned((0, 0), float("nan")),
    }
    causes = [cause for _, cause, _ in places(verify("f16", faults, dtype=torch.bfloat16))]
    assert causes == ["rope_pairing", "tensor_scaled", "tensor_corrupt", "nonfinite"]


@pytest.mark.slow
def test_an_update_that_the_file_cannot_show_is_no_pass(tmp_path, verify, adapter):
    edit_json(shutil.copytree(adapter, faint := tmp_path / "faint") / "adapter_config.json", lora_alpha=0.1)
    result = verify("q4_k_m", source=faint)
    assert result.verdict == "inconclusive"
    assert any("too small to show" in note for note in result.not_checked)


@pytest.mark.slow
@pytest.mark.parametrize("reference", ["auto", "transformers"])
def test_forgotten_saved_modules_belong_to_the_same_finding(tmp_path, base, ids_file, reference):
    adapter = write_adapter(tmp_path / "adapter", base, modules_to_save=["lm_head", "input_layernorm"])
    api.convert(base, out := tmp_path / "base.gguf", type="q8_0")
    result = api.verify(out, source=adapter, prompts=ids_file, reference=reference)
    assert [cause for _, cause, _ in places(result)] == ["wrong_model"]


@pytest.mark.slow
def test_repair_merges_what_was_forgotten(tmp_path, base, adapter):
    api.convert(base, forgotten := tmp_path / "base.gguf", type="q8_0")
    result = api.repair(forgotten, tmp_path / "out.gguf", source=adapter)
    assert (result.verdict, result.details["repaired"]) == ("pass", ["wrong_model"])
