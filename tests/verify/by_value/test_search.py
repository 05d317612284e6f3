"""The engine here is transformers with one mistake, and its trace has that library's names and shapes."""

import numpy as np
import pytest
import torch
import transformers
from transformers.models.granite import modeling_granite

from logitproof import api
from logitproof.engines.transformers_loading import load_checkpoint
from logitproof.errors import InputError
from tests.headlines import verdicts
from tests.tiny import TOKEN_IDS, quantized, quick_only, warned


def traced(path, source, mistake=lambda network, patch: None, kept=lambda name: True, **settings):
    config = transformers.AutoConfig.from_pretrained(source)
    config.rope_parameters |= settings.pop("rope", {})
    config.update(settings)
    network, values = load_checkpoint(source, "eager", config), {}
    for name, module in network.named_modules():
        module.register_forward_hook(lambda _, __, output, name=name: values.update({name: output}))
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        mistake(network, patch)
        scores = network(torch.tensor([TOKEN_IDS])).logits
    shown = {name: x.numpy() for name, x in values.items() if isinstance(x, torch.Tensor) and kept(name)}
    np.savez(path / "t.npz", token_ids=TOKEN_IDS, scores=scores.numpy(), **shown)
    return path / "t.npz"


def window(network, patch):
    usual, behind = modeling_granite.create_causal_mask, torch.ones(len(TOKEN_IDS), len(TOKEN_IDS)).tril(-9).bool()
    patch.setattr(modeling_granite, "create_causal_mask", lambda **given: usual(**given).masked_fill(behind, -1e30))


def heads_in_turn(network, patch):
    patch.setattr(modeling_granite, "repeat_kv", lambda heads, count: torch.cat([heads] * count, dim=1))


def late_queries(network, patch):
    usual, later = modeling_granite.apply_rotary_pos_emb, torch.arange(len(TOKEN_IDS))[None] + 1
    tables = network.model.rotary_emb.forward(torch.zeros(1), later)
    patch.setattr(modeling_granite, "apply_rotary_pos_emb", lambda *x: (usual(*x[:2], *tables)[0], usual(*x)[1]))


def one_added(network, patch):
    network.model.layers[1].post_attention_layernorm.weight += 1


def transposed(network, patch):
    matrix = network.model.layers[1].self_attn.o_proj.weight
    matrix.copy_(matrix.T.clone())


MISTAKES = {
    "rope_base": ({"rope": {"rope_theta": 777.0}}, "blk.0.self_attn", "rope_theta were 777,"),
    "rope_scaling": ({"rope": {"rope_type": "linear", "factor": 3.0}}, "blk.0.self_attn", "angles by 3,"),
    "norm_epsilon": ({"rms_norm_eps": 3e-4}, "blk.0.input_layernorm", "were 0.0003,"),
    "activation": ({"hidden_act": "gelu_pytorch_tanh"}, "blk.0.mlp", "were 'gelu_pytorch_tanh'"),
    "attention_scale": ({"attention_multiplier": 0.3}, "blk.0.self_attn", "were 0.3,"),
    "tensor_scaled": ({"logits_scaling": 3.0}, "logits", "logits_scaling were 3,"),
    "sliding_window": ({"mistake": window}, "blk.0.self_attn", "window of 9 tokens"),
    "gqa_mapping": ({"mistake": heads_in_turn}, "blk.0.self_attn", "h mod kv_heads"),
    "position_offset": ({"mistake": late_queries}, "blk.0.self_attn", "too late"),
    "norm_offset": ({"mistake": one_added}, "blk.1.post_attention_layernorm", "plus 1."),
    "transposed": ({"mistake": transposed}, "blk.1.self_attn", "o_proj.weight transposed"),
}


@pytest.mark.parametrize("cause", quick_only(list(MISTAKES), "rope_base", "sliding_window", "norm_offset"))
def test_a_mistake_is_placed_and_named(tmp_path, granite, cause):
    mistake, tap, words = MISTAKES[cause]
    (found,) = api.verify(granite[0], engine=traced(tmp_path, granite[0], **mistake)).findings
    assert (found.blame, found.cause, found.tap) == ("engine", cause, tap)
    assert words in found.detail


def test_a_sound_trace_passes_and_its_pairs_are_listed(tmp_path, granite):
    result = api.verify(granite[0], engine=traced(tmp_path, granite[0]))
    assert (verdicts(result), warned(result)) == ("engine: pass; file: not checked", [])
    assert result.details["pairs"]["the output of model.layers.1.mlp.up_proj"] == "model.layers.1.mlp.up_proj"
    assert "'scores' is the logits" in str(result.summary)


@pytest.mark.slow
@pytest.mark.parametrize("kept", [lambda name: name[-1:].isdigit(), lambda name: False], ids=["blocks", "logits"])
def test_a_few_values_are_enough(tmp_path, granite, kept):
    assert api.verify(granite[0], engine=traced(tmp_path, granite[0], kept=kept)).verdict == "pass"
    wrong = traced(tmp_path, granite[0], kept=kept, rope={"rope_theta": 777.0})
    assert [found.cause for found in api.verify(granite[0], engine=wrong).findings] == ["rope_base"]


@pytest.mark.slow
def test_two_mistakes_are_both_named(tmp_path, granite):
    wrong = traced(tmp_path, granite[0], one_added, rope={"rope_theta": 777.0})
    assert [found.cause for found in api.verify(granite[0], engine=wrong).findings] == ["rope_base", "norm_offset"]


def test_a_trace_without_a_result_is_inconclusive(tmp_path, granite):
    with np.load(traced(tmp_path, granite[0])) as whole:
        np.savez(tmp_path / "part.npz", **{name: whole[name] for name in ("token_ids", "model.layers.0")})
    assert api.verify(granite[0], engine=tmp_path / "part.npz").verdict == "inconclusive"


@pytest.mark.slow
def test_a_trace_of_the_source_passes_beside_a_quantized_file(tmp_path, granite, ids_file):
    file = quantized(granite[1], tmp_path / "m.gguf", "q4_0")
    result = api.verify(file, source=granite[0], engine=traced(tmp_path, granite[0]), prompts=ids_file)
    assert verdicts(result) == "engine: pass; file: pass"


def test_logits_of_a_part_of_the_vocabulary_are_refused(tmp_path, granite):
    with np.load(traced(tmp_path, granite[0])) as whole:
        np.savez(tmp_path / "part.npz", token_ids=TOKEN_IDS, logits=whole["scores"][..., :3])
    with pytest.raises(InputError, match="but the vocabulary has 320 tokens"):
        api.verify(granite[0], engine=tmp_path / "part.npz")


@pytest.mark.slow
def test_the_last_logits_alone_show_that_a_trace_follows_the_source(tmp_path, granite, ids_file):
    with np.load(traced(tmp_path, granite[0])) as whole:
        np.savez(tmp_path / "last.npz", token_ids=TOKEN_IDS, logits=whole["scores"][0, -1])
    file = quantized(granite[1], tmp_path / "m.gguf", "q4_0")
    result = api.verify(file, source=granite[0], engine=tmp_path / "last.npz", prompts=ids_file)
    assert (result.verdict, "follows the source's weights" in str(result.summary)) == ("pass", True)


def test_an_error_of_transformers_in_a_later_block_is_inconclusive(tmp_path, granite, monkeypatch):
    trace, usual = traced(tmp_path, granite[0]), modeling_granite.GraniteAttention.forward
    monkeypatch.setattr(modeling_granite.GraniteAttention, "forward", lambda x, **y: [usual][x.layer_idx](x, **y))
    result = api.verify(granite[0], engine=trace)
    assert (result.verdict, "transformers could not run" in result.inconclusive_because) == ("inconclusive", True)


@pytest.mark.slow
def test_a_factor_that_the_engine_applies_later_is_no_fault(tmp_path, granite):
    def moved(network, patch):
        for block in network.model.layers:
            block.self_attn.v_proj.weight *= 2
            block.self_attn.o_proj.weight /= 2

    assert api.verify(granite[0], engine=traced(tmp_path, granite[0], moved)).verdict == "pass"
