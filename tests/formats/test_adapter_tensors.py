import numpy as np
import pytest
import safetensors.torch
import torch

from logitproof import api
from logitproof.engines.transformers_loading import load_checkpoint
from logitproof.errors import InputError
from logitproof.formats.merged_tensors import is_merged, unmerged
from logitproof.formats.safetensors_reader import read_checkpoint_tensors, read_merge
from logitproof.model.model import open_model
from tests.adapters import merged_by_peft, write_adapter
from tests.tiny import TOKEN_IDS, edit_json, quick_only, write_checkpoint

TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True, "mlp_bias": True}
BOTH, QUERY = ["embed_tokens", "lm_head"], {"target_modules": ["q_proj"]}
CASES = {
    "plain": ({}, {}),
    "rsLoRA": ({}, {"use_rslora": True}),
    "patterns": (
        {},
        {"rank_pattern": {r"layers\.1\..*proj": 2, "v_proj": 7}, "alpha_pattern": {"^model.layers.0.mlp.up_proj": 3}},
    ),
    "rsLoRA with patterns": ({}, {"use_rslora": True, "rank_pattern": {"o_proj": 9}, "alpha_pattern": {"proj": 1}}),
    "one layer": ({}, {"layers_to_transform": 1, "exclude_modules": ["mlp.up_proj"]} | QUERY),
    "regular expression": ({}, {"target_modules": r".*\.[kv]_proj"}),
    "fan_in_fan_out on Linear": ({}, {"fan_in_fan_out": True}),
    "embedding and head": ({}, {"target_modules": BOTH}),
    "all biases": (BIASED, {"bias": "all"} | QUERY),
    "bias of the update": (BIASED, {"bias": "lora_only", "lora_bias": True}),
    "saved modules": ({}, {"modules_to_save": [*BOTH, "input_layernorm"]}),
    "resized": ({}, {"vocabulary": 328}),
    "resized and saved": ({}, {"vocabulary": 328, "modules_to_save": BOTH}),
    "resized and updated": ({}, {"vocabulary": 328, "target_modules": BOTH}),
    "tied, embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied, head": (TIED, {"target_modules": ["lm_head"]}),
    "tied, kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied, saved embedding": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied, saved head": (TIED, {"modules_to_save": ["lm_head"], "target_modules": ["embed_tokens"]}),
    "tied, saved together": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied, resized": (TIED, {"vocabulary": 328}),
    "tied, resized and saved": (TIED, {"vocabulary": 328, "modules_to_save": ["embed_tokens"]}),
}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "rank_pattern": {"gate_up_proj": 3}}
FAMILIES = {
    "gpt2": {"target_modules": ["c_attn", "c_proj", "c_fc", "wpe"], "fan_in_fan_out": True},
    "gpt_neox": {},
    "phi3": {},
    "gemma3_text": {"modules_to_save": ["q_norm"]},
    "qwen3_moe": EXPERTS | QUERY,
    "mixtral": {},
    "gpt_oss": EXPERTS | QUERY,
}


def assert_merged_as_by_peft(adapter, base, vocabulary=None):
    theirs, ours = merged_by_peft(adapter, base, vocabulary=vocabulary), load_checkpoint(adapter, "eager")
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    for name, wanted in theirs.state_dict().items():
        torch.testing.assert_close(ours.state_dict()[name], wanted, rtol=0, atol=3e-7 * wanted.abs().max(), msg=name)
    original = load_checkpoint(base, "eager").state_dict()
    assert any(not torch.equal(original[name], each) for name, each in theirs.state_dict().items())
    model = open_model(adapter)
    assert model.settings.tied_head == theirs.config.tie_word_embeddings
    logits = theirs(torch.tensor([TOKEN_IDS])).logits[0].detach().numpy()
    np.testing.assert_allclose(api.open_model(adapter).trace(TOKEN_IDS)["logits"], logits, atol=2e-4)


@pytest.mark.parametrize("case", quick_only(list(CASES), "patterns", "tied, resized and saved"))
def test_the_merged_weights_are_pefts(tmp_path, case):
    overrides, config = CASES[case]
    base = write_checkpoint(tmp_path / "base", **overrides)
    adapter = write_adapter(tmp_path / "adapter", base, **config)
    assert_merged_as_by_peft(adapter, base, config.get("vocabulary"))
    assert read_merge(adapter).changes_tied_matrix == (case in ("tied, embedding", "tied, head", "tied, kept tied"))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", FAMILIES)
def test_other_layouts_are_merged_as_by_peft(tmp_path, family_checkpoint, model_type):
    base = family_checkpoint(model_type)
    assert_merged_as_by_peft(write_adapter(tmp_path / "adapter", base, **FAMILIES[model_type]), base)


@pytest.fixture
def adapter(tmp_path, checkpoint):
    return write_adapter(tmp_path / "adapter", checkpoint, **QUERY)


def test_any_rows_can_be_read_alone_and_without_the_update(adapter, checkpoint):
    name, base = "model.layers.1.self_attn.q_proj.weight", read_checkpoint_tensors(checkpoint)
    tensors = read_checkpoint_tensors(adapter)
    assert [each for each in tensors if is_merged(tensors[each])] == [name.replace("1", "0"), name]
    whole, rows = tensors[name].rows(), np.array([9, 2, 2])
    np.testing.assert_array_equal(tensors[name].part(16, 32).rows(rows), whole[16 + rows])
    with unmerged():
        np.testing.assert_array_equal(tensors[name].part(16, 32).rows(rows), base[name].rows(16 + rows))
    assert (whole != base[name].rows()).any()


STEM = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{STEM}.lora_magnitude_vector": torch.ones(64)}, "q_proj.lora_magnitude_vector' has no place"),
        ({"base_model.model.score.weight": torch.ones(2, 64)}, "score.weight' has no place"),
        ({f"{STEM}.lora_B.weight": None}, "is not one of a pair of factors: its module has lora_A.weight"),
        ({f"{STEM}.lora_B.bias": torch.ones(64)}, "its module has lora_A.weight, lora_B.bias, lora_B.weight"),
        ({f"{STEM}.lora_B.weight": torch.ones(60, 4)}, r"does not fit the base's .* \(64, 64\); check base_model"),
        ({f"{STEM}.lora_A.weight": torch.ones(5, 64)}, "gives it the rank 4"),
        ({f"{STEM}.lora_A.weight": torch.ones(4, 64, 1)}, "is not a matrix"),
        ({f"{STEM}.lora_A.weight": torch.ones(0)}, r"has the type F32 and the shape \(0,\)"),
        ({f"{STEM[:-6]}o_proj.lora_A.weight": torch.ones(4, 64)}, "a module that adapter_config.json does not target"),
        ({"base_model.model.lm_head.weight": torch.ones(328, 64)}, "save_embedding_layers=True"),
        ({"base_model.model.model.norm.weight": torch.ones(65)}, "does not fit the base's model.norm.weight"),
    ],
)
def test_a_tensor_that_has_no_use_is_refused_by_name(adapter, changes, message):
    tensors = safetensors.torch.load((path := adapter / "adapter_model.safetensors").read_bytes()) | changes
    safetensors.torch.save_file({name: each for name, each in tensors.items() if each is not None}, path)
    with pytest.raises(InputError, match=message):
        open_model(adapter)


@pytest.mark.parametrize("changes", [{"layers_to_transform": [1]}, {"exclude_modules": ".*0.*"}])
def test_an_update_that_peft_would_drop_is_refused(adapter, changes):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(InputError, match=r"layers\.0.* does not target"):
        open_model(adapter)
