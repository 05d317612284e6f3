import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from logitproof import api
from logitproof.ablation import any_family
from logitproof.errors import InputError
from tests.ablation.test_task import write_task
from tests.plain_ablation import task_of
from tests.tiny import TOKEN_IDS, quick_only

TASK = task_of([TOKEN_IDS[:9], TOKEN_IDS[9:13]], "patch")
OPTIONS = {"zero": {}, "mean": {"positions": "all", "greedy": 2}, "patch": {"positions": "all"}}
# The later ones have post-norms, parallel sublayers, two FFNs side by side, shared keys and several streams.
CASES = [
    ("llama", "patch"),
    ("olmo2", "mean"),
    ("gpt_neox", "zero"),
    ("granitemoeshared", "zero"),
    ("gemma4_text", "zero"),
    ("deepseek_v4", "zero"),
]


def swept(model, folder, **options):
    result = api.ablate(model, prompts=write_task(folder.with_suffix(".jsonl"), TASK), folder=folder, **options)
    return result, safetensors.numpy.load_file(folder / "positions.safetensors")


def assert_same_sweep(ours, native):
    (result, arrays), (native_result, native_arrays) = ours, native
    assert (result.headline, result.metrics.keys()) == (native_result.headline, native_result.metrics.keys())
    for key in ("components", "greedy"):
        rows, native_rows = ([(x["name"], *x) for x in each.details.get(key, ())] for each in (result, native_result))
        assert rows == native_rows
    assert arrays.keys() == native_arrays.keys()
    for name, values in arrays.items():
        np.testing.assert_allclose(values, native_arrays[name], rtol=2e-3, atol=1e-4, err_msg=name)
    np.testing.assert_array_equal(arrays["logit_l2"] == 0, native_arrays["logit_l2"] == 0)


@pytest.mark.parametrize(("model_type", "ablation"), quick_only(CASES, ("llama", "patch")))
def test_the_effects_are_those_of_the_native_sweep(tmp_path, family_checkpoint, request, model_type, ablation):
    options = {"ablation": ablation, **OPTIONS[ablation]}
    native = swept(family_checkpoint(model_type), tmp_path / "native", **options)
    request.getfixturevalue("no_native_family")
    assert_same_sweep(swept(family_checkpoint(model_type), tmp_path / "generic", **options), native)


@pytest.mark.slow
@pytest.mark.usefixtures("no_native_family")
def test_waves_give_the_same_effects_and_too_little_memory_is_refused(tmp_path, checkpoint, monkeypatch):
    with pytest.raises(InputError, match="too small"):
        swept(checkpoint, tmp_path / "refused", memory="100M")
    whole = swept(checkpoint, tmp_path / "whole", ablation="mean")
    monkeypatch.setattr(any_family, "_branches_at_once", lambda *_: 4)
    assert_same_sweep(in_waves := swept(checkpoint, tmp_path / "waves", ablation="mean"), whole)
    assert (whole[0].metrics["waves"], in_waves[0].metrics["waves"]) == (1, 2)


def test_a_block_that_is_no_sum_of_its_modules_is_bypassed_whole(tmp_path):
    torch.manual_seed(0)
    # BLOOM's attention and FFN add the stream to their own outputs.
    config = transformers.BloomConfig(vocab_size=300, hidden_size=32, n_layer=2, n_head=2, initializer_range=0.2)
    (network := transformers.BloomForCausalLM(config).eval()).save_pretrained(tmp_path / "model")
    result, arrays = swept(tmp_path / "model", tmp_path / "result")
    assert [row["name"] for row in result.details["components"]] == ["blk.0", "blk.1"]
    assert "Each block is offered only whole" in " ".join(result.summary)
    with torch.no_grad():
        intact = network(ids := torch.tensor(TASK.prompts[:1])).logits[0, -1]
        network.transformer.h[1].register_forward_hook(lambda _, given, output: (given[0], *output[1:]))
        change = network(ids).logits[0, -1] - intact
    assert arrays["logit_l2"][1, 0] == pytest.approx(float(change.norm()), 1e-4)
    with pytest.raises(InputError, match=r"blk\.1 has no sublayer of its own"):
        swept(tmp_path / "model", tmp_path / "refused", components="blk.1.ffn")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"components": "layer,head"}, "--components head would need"),
        ({"components": "blk.0+blk.1.expert.2"}, "--components expert would need"),
        ({"top": 2}, "--top would need"),
    ],
)
@pytest.mark.usefixtures("no_native_family")
def test_what_takes_our_own_steps_is_refused_by_name(checkpoint, options, message):
    with pytest.raises(InputError, match=message):
        api.ablate(checkpoint, **options)
