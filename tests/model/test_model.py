import numpy as np
import pytest
import torch

from logitproof import api
from logitproof.errors import InputError
from logitproof.graph import weights as weights_module
from logitproof.model.model import open_model
from tests.tiny import VARIANTS, rewrite_gguf, write_checkpoint


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_checkpoint_and_its_gguf_open_as_the_same_model(tmp_path, variant):
    source = open_model(write_checkpoint(tmp_path / "m", **VARIANTS[variant]))
    api.convert(source.path, tmp_path / "m.gguf")
    file = open_model(tmp_path / "m.gguf")
    assert file.extent == source.extent
    assert file.weights.lazy.keys() == source.weights.lazy.keys()
    for name in source.weights.lazy:
        np.testing.assert_array_equal(file.weights[name], source.weights[name])


def test_weights_are_read_only_and_kept_within_a_budget(checkpoint, monkeypatch):
    small = open_model(checkpoint).weights
    assert small["blk.1.q"] is small["blk.1.q"]
    monkeypatch.setattr(weights_module, "KEPT_BYTES", 64 * 64 * 4)
    weights = open_model(checkpoint).weights
    with weights.cache.for_one_block():
        assert weights["blk.0.q"] is weights["blk.0.q"]
        assert weights["blk.1.q"] is not weights["blk.1.q"]
    assert weights["blk.0.q"] is not weights["blk.0.q"]
    with pytest.raises(ValueError, match="read-only"):
        weights["blk.0.q"][0] = 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mamba"}, "unsupported architecture 'mamba'"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "mscale": 3}}, "mscale"),
        ({"num_key_value_heads": 3}, "do not divide"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is set"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types is set"),
        ({"rope_theta": 1e39}, "rope_theta"),
        ({"name": "\ud800"}, "not valid JSON"),
        ({"head_dim": 15}, "rotated in pairs"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, config, message):
    with pytest.raises(InputError, match=message):
        open_model(write_checkpoint(tmp_path / "m", tokenizer=False, **config))


def test_an_unknown_harmless_key_is_reported(tmp_path, checkpoint):
    neutral = {"sliding_window": None, "pruned_heads": {}, "partial_rotary_factor": 1.0, "use_flash_attention_2": True}
    model = open_model(write_checkpoint(tmp_path / "m", trained_by="us", **neutral))
    assert (model.unread_keys, model.extent) == (("trained_by",), open_model(checkpoint).extent)


def test_a_stored_head_is_used_although_the_config_ties_it(tmp_path):
    def add_head(weights):
        weights["lm_head.weight"] = torch.ones(320, 64)

    model = open_model(write_checkpoint(tmp_path / "m", change=add_head, tie_word_embeddings=True))
    assert not model.settings.tied_head
    assert (model.weights["logits"] == 1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("lm_head.weight"), "'lm_head.weight': missing"),
        (lambda weights: weights.update({"model.layers.0.mlp.up_proj.bias": torch.ones(96)}), "no use for tensor"),
        (lambda weights: weights.update({"model.norm.weight": torch.ones(65)}), r"shape is \(65,\)"),
    ],
)
def test_a_checkpoint_has_exactly_its_tensors(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        open_model(write_checkpoint(tmp_path / "m", change=change))


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "unsupported architecture 'mamba'"),
        ({"general.type": "adapter"}, {}, "an adapter"),
        ({"llama.expert_count": 8}, {}, "expert_count"),
        ({"llama.rope.scaling.type": "dynamic"}, {}, "scaling is 'dynamic'"),
        ({"llama.rope.dimension_count": 7}, {}, "rotated in pairs"),
        ({"llama.block_count": None}, {}, "block_count.*missing"),
        ({"llama.block_count": "2"}, {}, "expected one int"),
        ({"llama.block_count": 1}, {}, "no use for it"),
        ({"llama.feed_forward_length": 128}, {}, "its shape is"),
        ({"llama.vocab_size": 321}, {}, "contradicts"),
        ({}, {"blk.1.attn_v.weight": None}, "'blk.1.attn_v.weight' is missing"),
        ({}, {"blk.0.attn_sinks.weight": np.zeros(8)}, "no use for tensor 'blk.0.attn_sinks"),
        ({}, {"rope_freqs.weight": np.zeros(8)}, "positive F32"),
    ],
)
def test_a_gguf_that_cannot_be_honoured_is_refused(tmp_path, converted, keys, tensors, message):
    with pytest.raises(InputError, match=message):
        open_model(rewrite_gguf(converted(), tmp_path / "m.gguf", keys, tensors))


def test_absent_keys_take_llama_cpps_defaults(tmp_path, converted):
    absent = ["rope.freq_base", "rope.dimension_count", "vocab_size", "attention.key_length", "attention.value_length"]
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", {f"llama.{key}": None for key in absent})
    model = open_model(converted())
    assert open_model(path).graph == model.with_settings(rope=model.settings.rope.with_base(10000.0)).graph
