import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from logitproof import api
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.errors import InputError
from logitproof.graph.taps import role_of
from logitproof.model.model import open_model
from tests.tiny import TOKEN_IDS, places


@pytest.fixture(scope="module")
def sound(checkpoint):
    return TransformersBackend(open_model(checkpoint)).trace(TOKEN_IDS)


@pytest.fixture
def judged(tmp_path, converted):
    def judge(taps, roles=None, token_ids=TOKEN_IDS, **declared):
        kept = {tap: values for tap, values in taps.items() if roles is None or role_of(tap) in roles}
        np.savez(tmp_path / "t.npz", token_ids=token_ids, **kept, **declared)
        return api.verify(converted(), engine=tmp_path / "t.npz")

    return judge


@pytest.mark.parametrize("roles", [None, ["resid_post"], ["logits"], ["q_rope", "ffn_out"]])
def test_any_subset_of_taps_passes_a_sound_engine_and_names_a_wrong_base(checkpoint, sound, judged, roles):
    assert judged(sound, roles).headline == "engine: pass; file: not checked"
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    config.rope_parameters["rope_theta"] = 1e4
    (found,) = judged(TransformersBackend(open_model(checkpoint), config).trace(TOKEN_IDS), roles).findings
    assert (found.blame, found.cause, found.layer) == ("engine", "rope_base", 0)
    assert "Its RoPE base is 10000." in found.detail


def test_what_no_fault_reproduces_is_unknown_with_its_place(sound, judged):
    noisy = sound["blk.1.up"] * np.random.default_rng(0).normal(1, 0.01, sound["blk.1.up"].shape)
    assert places(judged({"blk.1.ffn_norm": sound["blk.1.ffn_norm"], "blk.1.up": noisy})) == [
        ("engine", "unknown", "blk.1.up")
    ]


def test_gguf_row_order_must_be_declared(converted, sound, judged):
    model = open_model(converted())
    orders = {tap: model.gguf_order(tap) for tap in sound}
    theirs = {tap: x if orders[tap] is None else x[:, np.argsort(orders[tap])] for tap, x in sound.items()}
    assert judged(theirs, row_order="gguf").verdict == "pass"
    first = judged(theirs).findings[0]
    assert (first.cause, "declare" in first.remedy) == ("rope_pairing", True)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_16_bit_engine_passes_once_it_says_so(checkpoint, judged, precision):
    network = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=getattr(torch, precision))
    with torch.no_grad():
        output = network(torch.tensor([TOKEN_IDS]), output_hidden_states=True)
    taps = {"blk.0.resid_post": output.hidden_states[1].float().numpy(), "logits": output.logits.float().numpy()}
    assert judged(taps, precision=precision).verdict == "pass"
    assert judged(taps).verdict == "fail"


def test_llama_cpps_trace_of_a_quantized_file_passes(tmp_path, converted, ids_file):
    for name, taps in (("t.safetensors", ["*"]), ("t.npz", ["resid_post", "logits"])):
        api.trace(converted("q4_0"), tmp_path / name, backend="llamacpp", prompts=ids_file, taps=taps)
        assert api.verify(converted("q4_0"), engine=tmp_path / name).verdict == "pass"


def test_shifting_q_and_k_alike_is_harmless(checkpoint, judged):
    engine = TransformersBackend(open_model(checkpoint))
    engine.decoder.rotary_emb.register_forward_pre_hook(
        lambda _, inputs, options: (inputs, options | {"position_ids": options["position_ids"] + 1}), with_kwargs=True
    )
    result = judged(engine.trace(TOKEN_IDS))
    assert result.verdict == "pass"
    assert any("alike" in line for line in result.summary)


def test_batch_axes_last_logits_and_extra_entries_are_taken_as_people_save_them(sound, judged):
    taps = {"blk.0.q": sound["blk.0.q"].reshape(1, -1, 4, 16), "logits": sound["logits"][-1], "notes": np.ones(2)}
    result = judged(taps, token_ids=np.array([TOKEN_IDS], np.int32))
    assert result.verdict == "pass"
    assert "all but the last position" in str(result.not_checked)
    assert "'notes'" in str(result.not_checked)


@pytest.mark.parametrize(
    ("taps", "options", "message"),
    [
        ({"blk.0.resid_pots": np.ones(2)}, {}, "meant to be 'blk.0.resid_post'"),
        ({"blk.2.q": np.ones(2)}, {}, "last block is 1"),
        ({"embed": np.ones((64, 24))}, {}, "has shape"),
        ({"embed": np.ones((24, 64), int)}, {}, "float type"),
        ({"embed": np.ones((24, 64))}, {"token_ids": [999] * 24}, "outside the vocabulary"),
        ({"embed": np.ones((24, 64))}, {"token_ids": [1.0] * 24}, "row of integers"),
        ({"embed": np.ones((24, 64))}, {"precision": "int3"}, "precision"),
        ({"embed": np.array([{}])}, {}, "float type"),
    ],
)
def test_a_trace_that_does_not_fit_is_refused(judged, taps, options, message):
    with pytest.raises(InputError, match=message):
        judged(taps, **options)


def test_a_cut_trace_is_refused(tmp_path, converted):
    taps = NumpyBackend(open_model(converted())).trace(TOKEN_IDS) | {"token_ids": np.array(TOKEN_IDS)}
    np.savez(tmp_path / "t.npz", **taps)
    safetensors.numpy.save_file({tap: np.ascontiguousarray(x) for tap, x in taps.items()}, tmp_path / "t.safetensors")
    for path in (tmp_path / "t.npz", tmp_path / "t.safetensors"):
        path.write_bytes(path.read_bytes()[:-2000])
        with pytest.raises(InputError, match=path.name):
            api.verify(converted(), engine=path)
