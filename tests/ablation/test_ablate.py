import numpy as np
import pytest
import torch
import transformers

from logitproof import api
from logitproof.ablation.components import Component, Site
from logitproof.ablation.device_parity import device_parity
from logitproof.ablation.rows import component_rows
from logitproof.ablation.sweep import sublayers
from logitproof.ablation.sweep.readout import Effects
from logitproof.engines.streamed import weights
from logitproof.errors import InputError
from logitproof.evidence.resolve import resolve_name
from logitproof.model.model import open_model
from tests.tiny import write_jsonl


@pytest.mark.slow
def test_smollm2_matches_transformers_hooks(tmp_path):
    ids = [504, 3575, 282, 4649, 314, 7042, 30, 657, 314]
    network = transformers.AutoModelForCausalLM.from_pretrained(
        resolve_name("smollm2-135m").model.path, dtype=torch.float32
    )
    blocks, kept = network.model.layers, torch.arange(576) // 64 != 4
    hooks = {
        "blk.0.head.4": lambda: blocks[0].self_attn.o_proj.register_forward_pre_hook(lambda _, x: x[0] * kept),
        "blk.29.head.4": lambda: blocks[29].self_attn.o_proj.register_forward_pre_hook(lambda _, x: x[0] * kept),
        "blk.7": lambda: blocks[7].register_forward_hook(lambda _, x, y: x[0]),
        "blk.11.ffn": lambda: blocks[11].mlp.register_forward_hook(lambda _, x, y: y * 0),
        "blk.20.attn": lambda: blocks[20].self_attn.o_proj.register_forward_hook(lambda _, x, y: y * 0),
    }
    result = api.ablate(
        "smollm2-135m", components=list(hooks), prompts=write_jsonl(tmp_path / "p.jsonl", {"token_ids": ids})
    )
    assert len(result.details["components"]) == len(hooks)
    with torch.no_grad():
        intact = network(torch.tensor([ids])).logits.double().log_softmax(dim=-1)
        for row in result.details["components"]:
            with hooks[row["name"]]():
                gap = intact - network(torch.tensor([ids])).logits.double().log_softmax(dim=-1)
            assert row["kl"] == pytest.approx((intact.exp() * gap).sum(dim=-1).mean().item(), rel=1e-3, abs=1e-5)


def test_a_sweep_keeps_its_pictures_and_leaves_no_resume_state(tmp_path, home, family_checkpoint):
    result = api.ablate(family_checkpoint("mixtral"), components="layer,attn,head,ffn,expert", folder=tmp_path)
    spec = open_model(family_checkpoint("mixtral")).settings
    assert len(result.details["components"]) == spec.layers * (3 + spec.heads + spec.experts.count)
    assert {path.name for path in tmp_path.glob("*.png")} == {"layers.png", "heads.png", "experts.png"}
    assert (tmp_path / "report.html").read_text().count("data:image/png") == 3
    assert not list(home.glob("cache/unfinished/*/*"))


def test_positions_count_alike_and_intervals_resample_prompts():
    effects, component = Effects.blank(1, 12), Component("blk.0.ffn", "ffn", (Site("blk.0.ffn_out"),))
    effects.kl[0] = [1] * 9 + [5] * 3
    (row,) = component_rows([component], effects, [9, 3])
    assert (row["kl"], row["kl_interval"]) == (2, pytest.approx([1, 5]))
    assert component_rows([component], effects, [12])[0]["kl_interval"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": "expert"}, "has no experts"),
        ({"components": "heads"}, "unknown component 'heads'"),
        ({"components": "blk.2"}, "there is no blk.2"),
        ({"components": "blk.0.head.4"}, "4 heads"),
        ({"components": ","}, "no component"),
        ({"ablation": "noise"}, "'zero', 'mean' or 'patch'"),
        ({"positions": "first"}, "'all' or 'last'"),
        ({"ablation": "patch"}, "needs --prompts"),
        ({"greedy": 7}, "more than the 6 components"),
        ({"greedy": 1, "top": 1}, "give only one"),
        ({"memory": "1M"}, "this sweep needs"),
        ({"device": "cuda:99"}, "no GPU .* Nothing was run"),
        ({"tf32": True}, "needs the device cuda"),
    ],
)
def test_refusals(checkpoint, options, message):
    with pytest.raises(InputError, match=message):
        api.ablate(checkpoint, **options)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gemma3_text"])
def test_device_parity_passes_and_can_fail(tmp_path, monkeypatch, family_checkpoint, device_name, model_type):
    api.convert(family_checkpoint(model_type), tmp_path / "m.gguf", type="q8_0")
    model = open_model(tmp_path / "m.gguf")
    assert device_parity(model, device_name).verdict == "pass"
    unpack, normalized = weights.unpack, sublayers.normalized
    with monkeypatch.context() as patch:
        patch.setattr(weights, "unpack", lambda *arguments: unpack(*arguments) * np.float32(1 + 2**-22))
        assert device_parity(model, device_name).findings[0].cause == "tensor_corrupt"
    monkeypatch.setattr(sublayers, "normalized", lambda x, gain, *rest, **out: normalized(x, gain * 1.01, *rest, **out))
    assert device_parity(model, device_name).verdict == "fail"
