import re
from collections import Counter

import numpy as np
import pytest
import torch

from logitproof import api
from logitproof.ablation.components import KINDS, Component, select_components
from logitproof.ablation.sweep import engine, fused, plan, sublayers
from logitproof.ablation.sweep import resume_state as resume_state
from logitproof.ablation.sweep.engine import sweep
from logitproof.ablation.sweep.terms import PlainSteps
from logitproof.ablation.task import Task
from logitproof.engines.llamacpp.process import llamacpp_installed
from logitproof.engines.streamed import weights
from logitproof.engines.streamed.device import Device
from logitproof.errors import InputError
from logitproof.families import MODEL_TYPES
from logitproof.formats.sizes import parse_size
from logitproof.model.model import open_model
from tests.plain_ablation import plain_effects, task_of
from tests.tiny import TOKEN_IDS, VARIANTS, assigned, quick_only, rewrite_gguf, write_checkpoint

# Of unequal lengths, in no order; longer than any window; and on both sides of LongRoPE's switch.
PROMPTS = [TOKEN_IDS, TOKEN_IDS[5:8], TOKEN_IDS[3:10], [17], TOKEN_IDS[12:19]]
JOINT = ["blk.1.head.0+blk.1.head.3", "blk.0.head.1+blk.0.ffn", "blk.1.attn+blk.0.head.2"]
ABLATIONS = ["zero", "mean", "patch"]
NO_OP = Component("", "joint", ())


@pytest.fixture
def device(device_name):
    return Device(device_name)


@pytest.fixture
def in_small_pieces(monkeypatch, device):
    """Makes a small model take the paths of a large one."""
    device.matrix_elements, device.tile_rows = 1, 16
    monkeypatch.setattr(fused, "_BLOCK", 48)
    monkeypatch.setattr(fused, "QUERY_ROWS", 5)


def in_waves(monkeypatch, rows):
    real = plan._waves
    monkeypatch.setattr(
        plan, "_waves", lambda lengths, branches, shared, _, tile: real(lengths, branches, shared, rows, tile)
    )


def assert_exact(model, device, wanted=(*KINDS, *JOINT), prompts=PROMPTS, ablation="zero", positions="all", **options):
    # Some families have no heads in a block, or no FFN.
    parts = {f"blk.{model.graph.stage_of(part.tap)}.{part.kind}" for part in model.graph.parts}
    wanted = [each for each in wanted if parts.issuperset(re.findall(r"blk\.\d+\.[a-z]+", each))]
    branches = [NO_OP, *select_components(model.graph, wanted)]
    task = task_of(prompts, ablation, positions, answered="logits" in model.graph)
    outcome = sweep(model, task, branches, device, **options)
    expected = plain_effects(model, task, [each.name for each in branches])
    found = outcome.effects
    if "pooled" in model.graph:
        np.testing.assert_allclose(found.cosine_distance, expected["cosine_distance"], rtol=1e-3, atol=1e-7)
        assert found.cosine_distance[0].max() < 1e-10 < 1e-3 < found.cosine_distance[1].mean()
    if "logits" not in model.graph:
        return outcome
    np.testing.assert_allclose(found.kl, expected["kl"], rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(found.logit_l2, expected["logit_l2"], rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(found.top_change, expected["top_change"], atol=1e-4)
    for name in ("logit_diff_change", "logit_diff", *(["counterfactual_logit_diff"] if ablation == "patch" else [])):
        np.testing.assert_allclose(getattr(found, name), expected[name], atol=1e-4)
    np.testing.assert_array_equal(found.flipped, expected["flipped"])
    assert found.kl[0].max() < 1e-6 < 1e-2 < found.kl[1].mean()
    return outcome


@pytest.mark.parametrize("model_type", quick_only(MODEL_TYPES, "llama", "qwen3_5_moe_text"))
def test_each_family_equals_a_plain_float64_run_from_a_checkpoint(family_checkpoint, device, model_type):
    assert assert_exact(open_model(family_checkpoint(model_type)), device).waves == 1


@pytest.mark.parametrize("model_type", quick_only(MODEL_TYPES, "mixtral"))
@pytest.mark.usefixtures("in_small_pieces")
def test_each_family_in_parts_by_the_mean_from_a_quantized_gguf(tmp_path, family_checkpoint, device, model_type):
    # Only llama.cpp makes Q5_1, and a GPU's host may lack it.
    api.convert(family_checkpoint(model_type), tmp_path / "m.gguf", type="q5_1" if llamacpp_installed() else "q8_0")
    assert_exact(open_model(tmp_path / "m.gguf"), device, ablation="mean")


@pytest.mark.parametrize("model_type", quick_only(MODEL_TYPES, "mixtral"))
@pytest.mark.usefixtures("in_small_pieces")
def test_each_family_is_patched_in_parts_from_a_quantized_gguf(tmp_path, family_checkpoint, device, model_type):
    api.convert(family_checkpoint(model_type), tmp_path / "m.gguf", type="q8_0")
    model = open_model(tmp_path / "m.gguf")
    positions = "last" if "logits" in model.graph else "all"
    assert_exact(model, device, prompts=PROMPTS[1:], ablation="patch", positions=positions)


@pytest.mark.slow
@pytest.mark.usefixtures("in_small_pieces", "either_product")
@pytest.mark.parametrize("ablation", ["zero", "patch"])
def test_a_token_that_no_edit_reaches_has_no_effect_at_all(family_checkpoint, device, ablation):
    model = open_model(family_checkpoint("qwen3_5_moe_text"))
    branches = select_components(model.graph, ["expert"])
    device.tile_rows = 4
    found = sweep(model, task_of(PROMPTS, ablation), branches, device).effects.logit_l2
    expected = plain_effects(model, task_of(PROMPTS, ablation), [each.name for each in branches])["logit_l2"]
    assert found[expected == 0].max() == 0
    assert expected[found == 0].max() < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("ablation", ABLATIONS)
@pytest.mark.parametrize("model_type", ["gemma3_text", "mixtral", "gpt2"])
def test_the_fast_paths_are_optional(family_checkpoint, monkeypatch, device, model_type, ablation):
    model = open_model(family_checkpoint(model_type))
    assert not any(isinstance(term, PlainSteps) for each in sublayers.sublayers_of(model.graph) for term in each.terms)
    monkeypatch.setattr(sublayers, "fused_term", lambda *_: None)
    assert_exact(model, device, ablation=ablation)


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_a_decoder_that_pools_has_both_measures(checkpoint, device, pooling):
    assert_exact(open_model(checkpoint).with_settings(pooling=pooling), device)


@pytest.mark.slow
@pytest.mark.usefixtures("either_product")
@pytest.mark.parametrize("variant", ["biases", "nine to three", "one key head", "ungrouped"])
def test_other_shapes_with_either_product(tmp_path, device, variant):
    assert_exact(open_model(write_checkpoint(tmp_path / "m", **VARIANTS[variant])), device)


@pytest.mark.slow
@pytest.mark.parametrize("ablation", ABLATIONS)
@pytest.mark.parametrize("prompts", [PROMPTS, PROMPTS[:1]])
def test_waves_change_nothing(family_checkpoint, monkeypatch, device, prompts, ablation):
    in_waves(monkeypatch, 400)
    model = open_model(family_checkpoint("mixtral"))
    assert assert_exact(model, device, ["head", "expert", "ffn"], prompts, ablation=ablation).waves > 2


@pytest.mark.parametrize("ablation", ABLATIONS)
@pytest.mark.usefixtures("in_small_pieces")
def test_each_weight_is_unpacked_once(converted, monkeypatch, device, ablation):
    model, counted, real = open_model(converted("f16")), Counter(), weights.unpack

    def counting(raw, type_name):
        counted["bytes"] += raw.numel()
        return real(raw, type_name)

    monkeypatch.setattr(weights, "unpack", counting)
    sweep(model, task_of(PROMPTS, ablation), select_components(model.graph, KINDS), device)
    stored = {name: each.stored.nbytes for name, each in model.weights.lazy.items() if len(each.shape) == 2}
    # Each token's row of the embedding is read by itself, and so is each answer's row of the head.
    rows = (2 if ablation == "patch" else 1) * sum(map(len, PROMPTS)) + 2 * len(PROMPTS)
    assert counted["bytes"] == sum(stored.values()) - stored["embed"] + 2 * 64 * rows


@pytest.mark.parametrize(("rows", "steps", "ablation"), [(10**6, 3, "zero"), (100, 10, "zero"), (200, 10, "patch")])
def test_an_interrupted_sweep_goes_on_where_it_was(tmp_path, checkpoint, monkeypatch, device, rows, steps, ablation):
    monkeypatch.setattr(resume_state, "SECONDS_BETWEEN_SAVES", -1e9)
    in_waves(monkeypatch, rows)
    model, real, taken = open_model(checkpoint), engine._Sweep._step, []
    branches = select_components(model.graph, KINDS)

    def run(stop=None):
        def step(*arguments):
            real(*arguments)
            taken.append(1)
            if len(taken) == stop:
                raise KeyboardInterrupt

        taken.clear()
        monkeypatch.setattr(engine._Sweep, "_step", step)
        return sweep(model, task_of(PROMPTS, ablation), branches, device, resume_path=tmp_path / "mark")

    whole, all_steps = run(), len(taken)
    (tmp_path / "mark").write_bytes((tmp_path / "mark").read_bytes()[:-100])
    with pytest.raises(KeyboardInterrupt):
        run(stop=steps)
    resumed = run()
    assert len(taken) == all_steps - steps + 1
    assert whole.resumed_share == 0 < resumed.resumed_share
    np.testing.assert_equal(resumed.effects.arrays(), whole.effects.arrays())


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gemma2", "mixtral"])
@pytest.mark.parametrize("ablation", ABLATIONS)
@pytest.mark.usefixtures("two_threads")
def test_cores_with_tiles_of_their_own_are_exact(family_checkpoint, model_type, ablation):
    device = Device("cpu")
    device.tile_rows = 16
    assert_exact(open_model(family_checkpoint(model_type)), device, ablation=ablation)


def test_a_budget_that_cannot_work_is_refused_with_one_that_does(checkpoint, device_name):
    model = open_model(checkpoint)
    with pytest.raises(InputError, match="budget of 5M is too small") as refusal:
        assert_exact(model, Device(device_name, memory=5_000_000))
    assert_exact(model, Device(device_name, memory=parse_size(re.search(r"needs (\w+)", str(refusal.value))[1])))


def test_what_is_not_finite_is_an_error_with_its_place(tmp_path, converted, device):
    def swept(keys, tensors):
        model = open_model(rewrite_gguf(converted(), tmp_path / "m.gguf", keys, tensors))
        sweep(model, Task(PROMPTS), select_components(model.graph, ["attn"]), device)

    with pytest.raises(InputError, match=r"intact model is not finite from blk\.1\.resid_post on"):
        swept({}, {"blk.1.ffn_up.weight": assigned((0, 0), np.nan)})
    with pytest.raises(InputError, match="not finite from the logits on"):
        swept({}, {"output.weight": assigned((300, 0), np.nan)})
    # Only attention's bias keeps this stream from zero, which a norm without epsilon divides by.
    tensors = {"token_embd.weight": lambda rows: rows * 0 + 1, "blk.0.attn_output.weight": np.zeros((64, 64))}
    tensors |= {"blk.0.attn_output.bias": np.ones(64), "blk.0.ffn_down.weight": np.zeros((64, 96))}
    with pytest.raises(InputError, match=r"with blk\.0\.attn ablated, the logits are not finite"):
        swept({"llama.attention.layer_norm_rms_epsilon": 0.0}, tensors | {"blk.0.ffn_down.bias": -np.ones(64)})


def test_the_callers_precision_settings_do_not_reach_the_sweep(checkpoint, device):
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.place.type):
            assert_exact(open_model(checkpoint), device)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
