import shutil

import numpy as np
import pytest
import torch
import transformers

from logitproof import api
from logitproof.engines.transformers_loading import load_checkpoint
from logitproof.errors import InputError
from logitproof.formats.vectors import FFN_WRITER, RESIDUAL, Vector, read_vector
from logitproof.model.generic_family import open_generic
from logitproof.model.model import open_model
from logitproof.model.opening import open_subject
from logitproof.publish.convert import write_weights_alone
from logitproof.steering import calibrate
from logitproof.steering.effect import replies
from logitproof.steering.hooked import HookedSteerable
from logitproof.steering.native import NativeSteerable
from logitproof.steering.settings import SteerSettings
from logitproof.steering.steer import steer
from tests.tiny import write_jsonl

IDS = [5, 9, 33, 2, 60, 17, 41, 8, 23, 11]
SHARED = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "head_dim": 16}
SPARSE, HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
CONFIGS = {
    "deepseek_v4": {
        **dict.fromkeys(("q_lora_rank", "o_lora_rank", "index_head_dim"), 8),
        **dict.fromkeys(("o_groups", "num_experts_per_tok", "index_n_heads", "index_topk"), 2),
        "moe_intermediate_size": 16,
        "n_routed_experts": 4,
        "sliding_window": 4,
        "layer_types": ["sliding_attention", SPARSE, HEAVY, SPARSE],
        "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
        "compress_rates": {SPARSE: 4, HEAVY: 8},
    },
    "qwen3_5_text": {"intermediate_size": 48, "linear_key_head_dim": 8, "linear_value_head_dim": 8},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    torch.manual_seed(0)
    folders = {}
    for name, own in CONFIGS.items():
        config = transformers.AutoConfig.for_model(name, **SHARED, **own, num_key_value_heads=1, initializer_range=0.15)
        network = transformers.AutoModelForCausalLM.from_config(config)
        # As they are initialized, the streams are nearly equal, which would hide a mix-up.
        for key, values in network.named_parameters():
            if key.endswith("_hc.base"):
                values.data.normal_(0, 2)
        network.save_pretrained(folders.setdefault(name, tmp_path_factory.mktemp(name)))
    return folders


@pytest.fixture
def contrast(tmp_path, monkeypatch):
    # No test here reads the sample replies, which at full length take most of a calibration's time.
    monkeypatch.setattr(calibrate, "replies", lambda *arguments: replies(*arguments[:-1], 2))
    return {
        side: write_jsonl(tmp_path / f"{side}.jsonl", *({"token_ids": [*IDS[first:], last]} for first in range(6)))
        for side, last in (("positive", 7), ("negative", 50))
    }


def written_out(network, at_writer=lambda x: x, at_residual=lambda x: x):
    """Block 2's FFN and its fold into the streams, by hand. Returns the writer, the streams and the logits."""
    block, seen = network.model.layers[2], {}

    def instead(*_):
        post, mix, single = block.ffn_hc.forward(seen["before"])
        seen["writer"] = at_writer(block.mlp(block.post_attention_layernorm(single), input_ids=torch.tensor([IDS])))
        folded = torch.einsum("bts,bth->btsh", post, seen["writer"]) + torch.einsum(
            "btrs,btrh->btsh", mix, seen["before"]
        )
        return seen.setdefault("streams", at_residual(folded).contiguous())

    with (
        torch.no_grad(),
        block.ffn_hc.register_forward_pre_hook(lambda _, x: seen.update(before=x[0])),
        block.register_forward_hook(instead),
    ):
        logits = network(torch.tensor([IDS]), use_cache=False).logits[0]
    return seen["writer"][0, -1], seen["streams"][0, -1], logits


def test_deepseek_captures_and_binds_both_sites_and_both_widths(folders):
    steerable = HookedSteerable(open_generic(folders["deepseek_v4"]))
    assert (steerable.facts.streams, steerable.facts.default_hook) == (4, FFN_WRITER)
    network = load_checkpoint(folders["deepseek_v4"], "eager")
    writer, streams, baseline = written_out(network)
    assert torch.pdist(streams).min() > 0.1 * streams.norm(dim=1).mean()
    np.testing.assert_allclose(steerable.capture([IDS], FFN_WRITER, [2])[2][0, 0], writer, atol=1e-5)
    np.testing.assert_allclose(steerable.capture([IDS], RESIDUAL, [2])[2][0], streams, atol=1e-5)

    rows = torch.randn(4, 32, generator=torch.Generator().manual_seed(1))

    def without(x, row):
        return x - 0.8 * (x @ row)[..., None] * row / (row @ row)

    def by_stream(directions):
        return lambda x: torch.stack([without(x[:, :, at], row) for at, row in enumerate(directions)], dim=2)

    for values, mode, hook, by_hand in (
        (rows[0], "add", FFN_WRITER, {"at_writer": lambda x: x + 0.8 * rows[0]}),
        (rows[0], "project", FFN_WRITER, {"at_writer": lambda x: without(x, rows[0])}),
        (rows[0], "project", RESIDUAL, {"at_residual": by_stream([rows[0]] * 4)}),
        (rows.flatten(), "project", RESIDUAL, {"at_residual": by_stream(rows)}),
    ):
        expected = written_out(network, **by_hand)[2]
        with steerable.steered(Vector({2: values.numpy()}, mode, hook, 0.8)):
            np.testing.assert_allclose(steerable.probe([IDS], every_position=True), expected, atol=2e-5)
        assert (expected - baseline).abs().max() > 0.01
    with pytest.raises(InputError, match="only project"):
        steerable.bind(Vector({2: rows[0].numpy()}))


@pytest.mark.parametrize("name", CONFIGS)
def test_cached_generation_equals_whole_passes(folders, name):
    steerable, prompt = HookedSteerable(open_generic(folders[name])), list(IDS)
    steerable.bind(Vector({1: np.linspace(-1, 1, 32)}, hook=FFN_WRITER))
    for _ in range(5):
        prompt.append(int(steerable.probe([prompt]).argmax()))
    assert steerable.generate([IDS], 5, ()) == [prompt[len(IDS) :]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "hook", "width"),
    [
        ("qwen3_5_text", {}, RESIDUAL, 32),
        ("deepseek_v4", {}, FFN_WRITER, 32),
        ("deepseek_v4", {"site": "resid_post", "mode": "project"}, RESIDUAL, 32),
        ("deepseek_v4", {"hook": RESIDUAL, "mode": "project", "per_stream": True}, RESIDUAL, 128),
    ],
)
@pytest.mark.usefixtures("only_first_families")
def test_calibration(tmp_path, folders, contrast, name, options, hook, width):
    result = api.calibrate(folders[name], tmp_path / "v.gguf", **contrast, **options)
    assert [canary["passed"] for canary in result.details["canaries"]] == [True] * 4 + [None]
    assert (read_vector(tmp_path / "v.gguf").hook, read_vector(tmp_path / "v.gguf").width) == (hook, width)
    with pytest.raises(InputError, match="blocks 1 to 3"):
        api.calibrate(folders[name], tmp_path / "w.gguf", **contrast, **options, layer=4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_5_text", {}),
        ("qwen3_5_text", {"hook": FFN_WRITER}),
        ("deepseek_v4", {}),
        ("deepseek_v4", {"hook": RESIDUAL, "mode": "project"}),
        ("deepseek_v4", {"hook": RESIDUAL, "mode": "project", "per_stream": True}),
    ],
)
def test_a_gguf_gives_the_vector_and_the_steered_tokens_of_the_adapter(
    tmp_path, folders, contrast, request, name, options
):
    write_weights_alone(open_model(folders[name]), tmp_path / "m.gguf")
    native, adapter = NativeSteerable(open_model(tmp_path / "m.gguf")), HookedSteerable(open_generic(folders[name]))
    api.calibrate(tmp_path / "m.gguf", tmp_path / "native.gguf", **contrast, **options)
    request.getfixturevalue("only_first_families")
    api.calibrate(folders[name], tmp_path / "adapter.gguf", **contrast, **options)
    ours, theirs = (read_vector(tmp_path / f"{each}.gguf") for each in ("native", "adapter"))
    assert (ours.hook, ours.mode, ours.directions.keys()) == (theirs.hook, theirs.mode, theirs.directions.keys())
    for layer, direction in ours.directions.items():
        np.testing.assert_allclose(direction, theirs.directions[layer], atol=2e-5)
    with native.steered(ours), adapter.steered(ours):
        np.testing.assert_allclose(native.probe([IDS], True), adapter.probe([IDS], True), atol=1e-4)
        assert native.generate([IDS], 9, ()) == adapter.generate([IDS], 9, ())


@pytest.mark.slow
def test_a_vector_of_a_checkpoint_steers_its_gguf_as_in_a_native_family(
    tmp_path, checkpoint, converted, contrast, request
):
    def replies_of(source, **options):
        subject = open_subject("", file, source, "generic")
        return steer(subject, SteerSettings(vectors=[str(tmp_path / "v.gguf")], prompt="the", new_tokens=6, **options))

    file = converted("q4_0")
    api.calibrate(checkpoint, tmp_path / "v.gguf", **contrast, layer=1, strength=3)
    native = replies_of(checkpoint).details["token_ids"]
    assert native["baseline"] != native["steered"]
    request.getfixturevalue("no_native_family")
    api.calibrate(checkpoint, tmp_path / "v.gguf", **contrast, layer=1, strength=3)
    assert replies_of(checkpoint).details["token_ids"] == native
    shutil.copytree(checkpoint, config := tmp_path / "config", ignore=shutil.ignore_patterns("*.safetensors"))
    assert replies_of(config, any_model=True).details["token_ids"] == native
