import numpy as np
import pytest
import torch

from logitproof import api
from logitproof.engines.llamacpp import engine
from logitproof.verify.by_value import failure, rounding_errors
from logitproof.verify.by_value.rounding_errors import CleanRun
from logitproof.verify.by_value.tensor_noise import TensorNoise
from logitproof.verify.judges.noise import rounding_spread
from tests.tiny import TOKEN_IDS, rewrite_gguf, write_checkpoint


@pytest.fixture
def forced(checkpoint, converted, ids_file):
    def verify(path=None, source=checkpoint):
        return api.verify(path or converted("q8_0"), source=source, prompts=ids_file, reference="transformers")

    return verify


def noises(result):
    return np.array([each.noise for each in result.comparisons if each.kind == "span"])


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16", "int8_block32"])
def test_its_errors_are_as_large_as_those_of_the_built_in_steps(precision):
    x = torch.randn(200, 256, generator=torch.Generator().manual_seed(0))
    errors = (TensorNoise(0).of_rounding(x, precision) - x).numpy() / rounding_spread(x.numpy(), precision)
    assert errors.std() == pytest.approx(1, rel=0.03)


@pytest.mark.slow
def test_the_estimated_noise_of_a_product_is_the_measured_one(forced, monkeypatch):
    measured = noises(forced())
    monkeypatch.setattr(rounding_errors, "LEAST_WEIGHTS_TO_ESTIMATE", 0)
    ratios = noises(result := forced()) / measured
    assert (result.verdict, (ratios != 1).any()) == ("pass", True)
    assert 0.7 < ratios.min() < ratios.max() < 1.4


@pytest.mark.slow
def test_slabs_of_logits_and_pieces_of_a_run_leave_nothing_out(tmp_path, converted, forced, monkeypatch):
    whole = forced()
    monkeypatch.setattr(failure, "_LOGITS_AT_ONCE", 2000)
    monkeypatch.setattr(engine, "takes_one_call", lambda *_: False)
    monkeypatch.setattr(engine, "calls_of", lambda tokens, _: (tokens - 9, 9))
    monkeypatch.setattr(engine, "PIECE_VALUES", 2**14)
    parts = forced()
    assert (parts.verdict, parts.curves.keys()) == ("pass", whole.curves.keys())
    (prompt,) = whole.curves["engine.kl"]
    assert list(parts.curves["engine.kl"][prompt]) == list(range(len(TOKEN_IDS)))
    taps = [{each.tap for each in result.comparisons if each.prompt == prompt} for result in (parts, whole)]
    assert taps[0] == taps[1]
    wrong = rewrite_gguf(converted("q8_0"), tmp_path / "m.gguf", {"llama.rope.freq_base": 777.0})
    assert [found.cause for found in forced(wrong).findings] == ["rope_base"]


@pytest.mark.slow
def test_a_product_that_nearly_cancels_is_judged_with_ggmls_own_rounding(tmp_path, forced):
    def cancel(weights):
        # One large element of the input sets the step of its whole block, and the values ignore it.
        weights["model.layers.0.input_layernorm.weight"][::32] = 150
        for role in "qkv":
            weights[f"model.layers.0.self_attn.{role}_proj.weight"][:, ::32] = 0

    api.convert(source := write_checkpoint(tmp_path / "m", change=cancel), tmp_path / "m.gguf", type="q8_0")
    result = forced(tmp_path / "m.gguf", source)
    assert result.verdict == "pass"
    assert max(each.relative_error for each in result.comparisons if "v_proj" in each.tap) > 0.1


def test_only_a_token_whose_choice_rounding_could_change_is_near_a_tie():
    scores = torch.tensor([[3.0, 1.0, 0.99999], [3.0, 1.0, 0.5], [3.0, -torch.inf, -torch.inf], [1.0, 1.0, 0.0]])
    runs = [CleanRun(), CleanRun()]
    for run, error in zip(runs, (0, 1e-5), strict=True):
        with run:
            (scores + error).topk(2)
    assert runs[0].near_ties(runs[1:], tokens=4).tolist() == [True, False, False, False]
