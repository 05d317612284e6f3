import pytest

from logitproof import api
from logitproof.engines.streamed.device import Device
from logitproof.engines.torch_backend import TorchBackend
from logitproof.graph import torch_ops
from logitproof.graph.operators import Activate
from logitproof.model.model import open_model
from logitproof.verify.devices import operator_parity, require_passed
from tests.tiny import places, rewrite_gguf, write_checkpoint


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "gemma4_text", "qwen3_5_text", "deepseek_v4", "bert"])
def test_operator_parity_passes(tmp_path, family_checkpoint, device_name, model_type):
    api.convert(family_checkpoint(model_type), tmp_path / "m.gguf", type="q8_0")
    result = operator_parity(open_model(tmp_path / "m.gguf"), Device(device_name))
    assert (result.findings, 0 < result.metrics["device.steps.share_of_limit"] <= 1) == ([], True)


def test_a_device_that_computes_one_step_wrongly_is_refused(monkeypatch, converted, device_name):
    monkeypatch.setitem(torch_ops.TABLE, Activate, lambda *arguments: torch_ops.activate(*arguments) * 1.001)
    with pytest.raises(api.LogitproofError, match=r"nothing was run.*blk\.0\.act differs"):
        require_passed(operator_parity(open_model(converted()), Device(device_name)))


def test_verify_gives_the_same_answers_with_pytorch_as_its_reference(
    tmp_path, monkeypatch, checkpoint, converted, ids_file, device_name
):
    if device_name == "cpu":
        monkeypatch.setattr("logitproof.verify.verify._arithmetic", lambda model, *_: TorchBackend(model))
    broken = rewrite_gguf(converted("q8_0"), tmp_path / "broken.gguf", {"llama.rope.freq_base": 100.0})
    options = {"source": checkpoint, "engine": "numpy", "prompts": ids_file, "device": device_name}
    sound = api.verify(converted("q8_0"), **options)
    assert (sound.verdict, "against the torch reference" in " ".join(sound.summary)) == ("pass", True)
    assert places(api.verify(broken, **options)) == [("file", "rope_base", "blk.0.q_rope")]


def test_pytorch_repeats_the_rounding_of_llamacpp(monkeypatch, converted, ids_file):
    monkeypatch.setattr("logitproof.verify.verify._arithmetic", lambda model, *_: TorchBackend(model))
    result = api.verify(converted("q4_0"), prompts=ids_file)
    assert (result.verdict, any(each.emulated_error for each in result.comparisons)) == ("pass", True)


@pytest.mark.slow
def test_calibrate_gives_the_same_vector_on_each_device(tmp_path, device_name):
    source = write_checkpoint(tmp_path / "m", num_hidden_layers=3, max_position_embeddings=256)
    options = {"positive": "french", "negative": "english", "layer": 1}
    results = [api.calibrate(source, tmp_path / "v.gguf", device=each, **options) for each in ("cpu", device_name)]
    assert results[1].verdict == "pass"
    assert results[1].metrics == pytest.approx(results[0].metrics, rel=1e-2, abs=1e-4)


def test_a_device_that_is_absent_is_refused_by_each_command(tmp_path, checkpoint, converted):
    for command, options in (
        (api.verify, {"model": converted()}),
        (api.quality, {"files": converted(), "source": checkpoint}),
        (api.quantize, {"source": checkpoint, "out": tmp_path / "q.gguf", "like": "q4_0"}),
        (api.calibrate, {"model": checkpoint, "out": tmp_path / "v.gguf", "positive": "french", "negative": "english"}),
    ):
        with pytest.raises(api.LogitproofError, match="there is no GPU for the device cuda:99"):
            command(**options, device="cuda:99")
