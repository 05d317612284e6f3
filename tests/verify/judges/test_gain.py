import numpy as np
import pytest

from logitproof import api
from logitproof.contract.planting.narrow_engines import NARROW_ENGINES
from logitproof.engines.llamacpp.runner import Runner
from logitproof.verify.judges.gain import sure_gain
from tests.engines.test_server import serving
from tests.tiny import TOKEN_IDS, places, quantized, quick_only, write_checkpoint
from tests.traces import BLOCKS, bench_of, causes, saved


def overstate_logits(monkeypatch):
    decode = Runner.decode
    monkeypatch.setattr(Runner, "decode", lambda *given, **named: decode(*given, **named) * np.float32(1.01))


@pytest.mark.parametrize("shown", quick_only(["blocks", "logits", "last logits"], "blocks"))
@pytest.mark.parametrize(
    "declared", [{"precision": "bfloat16"}, {"precision": "ggml"}, {"precision": "ggml", "cache_type": "q8_0"}]
)
def test_logits_one_percent_too_large_fail_whatever_the_rounding(tmp_path, checkpoint, converted, declared, shown):
    bench = bench_of(checkpoint, file := converted("q4_0"))
    with bench.patches:
        NARROW_ENGINES[declared["precision"]](bench)
        taps = bench.engine.trace(TOKEN_IDS)
    logits, roles = taps["logits"][-1 if shown == "last logits" else ...], BLOCKS if shown == "blocks" else ["logits"]

    def verify(factor):
        return api.verify(file, engine=saved(tmp_path, taps | {"logits": logits * factor}, roles, **declared))

    assert verify(1).verdict == "pass"
    assert places(verify(0.99 if shown == "logits" else 1.01)) == [("engine", "tensor_scaled", "logits")]


def test_a_block_that_is_one_percent_too_large_fails_in_bfloat16(tmp_path, checkpoint):
    NARROW_ENGINES["bfloat16"](bench := bench_of(checkpoint))
    taps = {"blk.0.resid_post": bench.engine.trace(TOKEN_IDS)["blk.0.resid_post"] * 1.01}
    (found,) = api.verify(checkpoint, engine=saved(tmp_path, taps, precision="bfloat16")).findings
    assert (found.cause, "times the reference's for the usual token" in found.detail) == ("tensor_scaled", True)


@pytest.mark.parametrize("type_name", quick_only(["bf16", "q8_0"], "q8_0"))
def test_a_single_step_of_llama_cpp_fails_by_its_gain(monkeypatch, converted, ids_file, type_name):
    overstate_logits(monkeypatch)
    assert places(api.verify(converted(type_name), prompts=ids_file)) == [("engine", "tensor_scaled", "logits")]


@pytest.mark.slow
def test_a_family_without_a_reference_fails_by_its_gain(tmp_path, monkeypatch, ids_file):
    def exact_in_q8_0(weights):
        for values in (each for each in weights.values() if each.ndim == 2):
            values.mul_(512).round_().clamp_(-127, 127).div_(512)
            values[:, ::32] = 127 / 512

    api.convert(
        source := write_checkpoint(tmp_path / "m", change=exact_in_q8_0), file := tmp_path / "m.gguf", type="q8_0"
    )
    monkeypatch.setattr("logitproof.model.model.FAMILIES", [])
    assert api.verify(file, source=source, prompts=ids_file).verdict == "pass"
    overstate_logits(monkeypatch)
    assert causes(api.verify(file, source=source, prompts=ids_file)) == [("file", "tensor_scaled")]


@pytest.mark.slow
@pytest.mark.parametrize("type_name", ["f32", "q4_0"])
def test_a_server_fails_by_its_gain(tmp_path, granite_pair, ids_file, type_name):
    file = quantized(granite_pair[1], tmp_path / "m.gguf", type_name)
    with serving(file, "--override-kv", f"granite.logit_scale=float:{2 / 1.01}") as url:
        assert causes(api.verify(file, engine=url, prompts=ids_file)) == [("engine", "tensor_scaled")]


def test_noise_is_no_gain_whether_or_not_a_norm_follows_it():
    expected, noise = np.random.default_rng(0).normal(size=(2, 64, 4096))
    noisy = expected + 0.3 * noise
    for actual in (noisy, noisy / 1.09**0.5):
        assert abs(sure_gain("blk.0.up", expected, actual)) < 2e-3
    assert sure_gain("logits", expected, 1.01 * expected - 7) == pytest.approx(0.01)
