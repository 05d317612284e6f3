import shutil
import subprocess

import gguf
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from safetensors.torch import load_file

from logitproof import api
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.errors import InputError
from logitproof.graph.taps import role_of
from logitproof.model.model import open_model
from tests.headlines import verdicts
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


@pytest.mark.slow
@pytest.mark.parametrize("roles", [None, ["resid_post"], ["logits"], ["q_rope", "ffn_out"]])
def test_any_subset_of_taps_passes_a_sound_engine_and_names_a_wrong_base(checkpoint, sound, judged, roles):
    assert judged(sound, roles).headline.startswith("engine: pass; file: not checked")
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    config.rope_parameters["rope_theta"] = 1e4
    (found,) = judged(TransformersBackend(open_model(checkpoint), config).trace(TOKEN_IDS), roles).findings
    assert (found.blame, found.cause, found.layer) == ("engine", "rope_base", 0)
    assert "The engine's RoPE base is 10000." in found.detail


def test_what_no_fault_reproduces_is_unknown_with_its_place(sound, judged):
    noisy = sound["blk.1.up"] * np.random.default_rng(0).normal(1, 0.01, sound["blk.1.up"].shape)
    assert places(judged({"blk.1.ffn_norm": sound["blk.1.ffn_norm"], "blk.1.up": noisy})) == [
        ("engine", "unknown", "blk.1.up")
    ]


def test_damaged_rows_are_named_with_their_weight(sound, judged):
    halved = sound["blk.1.up"].copy()
    halved[:, 5:8] /= 2
    (found,) = judged({"blk.1.ffn_norm": sound["blk.1.ffn_norm"], "blk.1.up": halved}).findings
    assert "3 rows of the weight for blk.1.up are wrong, the first being row 5" in found.detail


@pytest.mark.slow
def test_rows_that_differ_in_the_last_bit_are_not_counted_as_damaged(checkpoint, sound, judged):
    # With one input channel in use, a product is one multiplication, and so the same on every processor.
    normed = np.zeros_like(sound["blk.1.ffn_norm"])
    normed[:, 0] = 1
    up = normed @ load_file(checkpoint / "model.safetensors")["model.layers.1.mlp.up_proj.weight"].float().numpy().T
    up[:, :2] = np.nextafter(up[:, :2], np.inf)
    up[:, 5:8] /= 2
    details = [found.detail for found in judged({"blk.1.ffn_norm": normed, "blk.1.up": up}).findings]
    assert any("3 rows of the weight for blk.1.up are wrong, the first being row 5" in each for each in details)


def test_a_trace_of_the_checkpoint_held_against_a_quantized_file_gets_a_hint(tmp_path, sound, converted):
    np.savez(tmp_path / "t.npz", token_ids=TOKEN_IDS, **{"blk.0.resid_post": sound["blk.0.resid_post"]})
    (found,) = api.verify(converted("q8_0"), engine=tmp_path / "t.npz").findings
    assert "The file is quantized, so a trace made with the checkpoint's weights" in found.detail


def test_gguf_row_order_must_be_declared(converted, sound, judged):
    model = open_model(converted())
    orders = {tap: model.gguf_order(tap) for tap in sound}
    theirs = {tap: x if orders[tap] is None else x[:, np.argsort(orders[tap])] for tap, x in sound.items()}
    assert judged(theirs, row_order="gguf").verdict == "pass"
    first = judged(theirs).findings[0]
    assert (first.cause, "declare" in first.remedy) == ("rope_pairing", True)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_16_bit_engine_passes_once_it_says_so(checkpoint, judged, precision):
    network = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=getattr(torch, precision))
    with torch.no_grad():
        output = network(torch.tensor([TOKEN_IDS]), output_hidden_states=True)
    taps = {"blk.0.resid_post": output.hidden_states[1].float().numpy(), "logits": output.logits.float().numpy()}
    assert judged(taps, precision=precision).verdict == "pass"
    assert f"`precision: {precision}`" in judged(taps).findings[-1].detail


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
        ({"embed": np.ones((24, 64))}, {"cache_type": "q3"}, "cache_type"),
        ({"embed": np.ones((24, 64))}, {"chunks": "20,5"}, "add up to 25"),
        ({"embed": np.ones((24, 64))}, {"positions": np.arange(24)[::-1]}, "later than the one before"),
        ({"embed": np.ones((24, 64))}, {"positions": np.arange(50, 74)}, "beyond the context"),
        ({"Qcur-0": np.ones((24, 64))}, {}, "meant to be 'blk.0.q_rope'"),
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


def test_a_trace_that_judges_no_block_is_inconclusive_and_has_no_kl(sound, judged):
    result = judged({"embed": sound["embed"], "layer_0": 2 * sound["blk.0.resid_post"]})
    assert verdicts(result) == "engine: inconclusive; file: not checked; not reached: the steps after embed"
    assert "engine.mean_kl" not in result.metrics
    first = {"blk.0.resid_post": sound["blk.0.resid_post"]}
    assert verdicts(judged(first)) == "engine: pass; file: not checked; not reached: the steps after blk.0.resid_post"
    assert judged(first | {"layer_1": 2 * sound["blk.1.resid_post"]}).verdict == "inconclusive"


@pytest.mark.parametrize("token_ids", [[7], [7] * 12])
def test_one_token_cannot_show_attention(checkpoint, judged, token_ids):
    trace = TransformersBackend(open_model(checkpoint)).trace(token_ids)
    assert judged(trace, token_ids=token_ids).verdict == "inconclusive"


@pytest.mark.slow
@pytest.mark.parametrize("narrow", ["logits", "blk.1.resid_post", "blk.1.q"])
def test_one_narrow_tap_does_not_loosen_the_others(checkpoint, sound, judged, narrow):
    config = transformers.AutoConfig.from_pretrained(checkpoint, rms_norm_eps=1e-6)
    wrong = TransformersBackend(open_model(checkpoint), config).trace(TOKEN_IDS)
    assert judged(sound | {narrow: sound[narrow].astype(np.float16)}).verdict == "pass"
    assert [found.cause for found in judged(wrong | {narrow: wrong[narrow].astype(np.float16)}).findings] == [
        "norm_epsilon"
    ]


def test_llama_cpps_names_for_its_nodes_are_read(sound, judged):
    named = {
        "l_out-0": sound["blk.0.resid_post"],
        "l_out-1": sound["blk.1.resid_post"],
        "result_output": sound["logits"],
    }
    assert (judged(named).verdict, judged(named).metrics["engine.steps"]) == ("pass", 3)


def test_positions_may_start_late(checkpoint, judged):
    engine = TransformersBackend(open_model(checkpoint))
    engine.decoder.rotary_emb.register_forward_pre_hook(
        lambda _, inputs, options: (inputs, options | {"position_ids": options["position_ids"] + 30}), with_kwargs=True
    )
    trace, positions = engine.trace(TOKEN_IDS), np.arange(30, 54)
    result = judged(trace, positions=positions)
    assert (result.verdict, any("alike" in line for line in result.summary)) == ("pass", False)
    trace["blk.1.up"] = trace["blk.1.up"] * np.where(positions < 40, 1, 2)[:, None]
    assert judged(trace, positions=positions).findings[0].position == 40


def test_a_quantized_cache_passes_once_it_is_declared(checkpoint, judged, monkeypatch):
    def rounded(x):
        rows = x.transpose(1, 2).flatten(2).numpy()
        return torch.tensor(gguf.dequantize(gguf.quantize(rows, kind), kind)).unflatten(2, (2, -1)).transpose(1, 2)

    llama, kind = transformers.models.llama.modeling_llama, gguf.GGMLQuantizationType.Q4_0
    attend = llama.eager_attention_forward
    monkeypatch.setattr(
        llama,
        "eager_attention_forward",
        lambda own, q, k, v, *rest, **more: attend(own, q, rounded(k), rounded(v), *rest, **more),
    )
    trace, roles = TransformersBackend(open_model(checkpoint)).trace(TOKEN_IDS), ["attn_out", "resid_post", "logits"]
    declared = judged(trace, roles, cache_type="Q4_0")
    assert (declared.verdict, any("q4_0 KV cache" in line for line in declared.summary)) == ("pass", True)
    assert "`cache_type: q4_0`" in judged(trace, roles).findings[0].remedy


@pytest.mark.parametrize(("options", "causes"), [([], []), (["--rope-freq-base", "1000"], ["rope_base"])])
def test_what_llama_results_writes_is_a_trace(tmp_path, converted, options, causes):
    if not shutil.which("llama-results"):
        pytest.skip("llama-results is not on the PATH")
    prompt, out = "the ferry is in the harbour before winter", tmp_path / "results.gguf"
    subprocess.run(
        ["llama-results", "-m", converted(), "-p", prompt, "-o", out, *options], check=True, capture_output=True
    )
    result = api.verify(converted(), engine=out)
    assert (result.verdict == "pass", [found.cause for found in result.findings]) == (not causes, causes)
    with pytest.raises(InputError, match="only if `llama-results` wrote it"):
        api.verify(converted(), engine=converted("q8_0"))
