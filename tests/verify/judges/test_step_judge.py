import numpy as np
import pytest

from logitproof import api
from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.model.model import open_model
from logitproof.verify.judges.judge import Judge
from logitproof.verify.judges.spans import spans_of
from logitproof.verify.tolerances import step_profile
from tests.tiny import TOKEN_IDS, write_checkpoint


class OverstatesOneTap(LlamaCppBackend):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.planted = {}

    def _forward(self, token_ids, visit, wanted, start):
        def overstate(tap, values):
            return visit(tap, values * np.float32(1 + self.planted.get(tap, 0)))

        super()._forward(token_ids, overstate, wanted, start)


def wrong_taps(engine):
    judge, reference = Judge(engine), NumpyBackend(engine.model)
    comparisons = [each for span in spans_of(engine, "ids", TOKEN_IDS) for each in judge.judge(reference, span)]
    suspects = [each for each in comparisons if each.doubtful or not each.within_limit]
    return [(each.tap, "doubtful" if each.doubtful else "wrong") for each in suspects]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("type_name", "cache_type", "profile"),
    [
        ("f32", "f32", "float32"),
        ("f16", "f16", "float16"),
        ("bf16", "f32", "bfloat16"),
        ("q8_0", "f32", "int8_block32"),
        ("q4_1", "f32", "int8_block32"),
        ("q4_k_m", "f16", "int8_block256"),
    ],
)
def test_each_profile_passes_llama_cpp_and_catches_its_smallest_fault_at_every_step(
    tmp_path, type_name, cache_type, profile
):
    source = write_checkpoint(tmp_path / "m", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    api.convert(source, tmp_path / "m.gguf", type=type_name)
    with OverstatesOneTap(open_model(tmp_path / "m.gguf"), cache_type) as engine:
        assert engine.precision("blk.0.up") == profile
        assert wrong_taps(engine) == []
        for tap in engine.taps():
            limits = step_profile(engine.precision(tap))
            engine.planted = {tap: limits.smallest_fault}
            assert wrong_taps(engine)[:1] == [(tap, "wrong")]
            if limits.emulation:
                engine.planted = {tap: limits.emulation.smallest_fault}
                assert wrong_taps(engine)[:1] == [(tap, "doubtful")]


@pytest.mark.parametrize("type_name", ["f16", "q8_0"])
def test_activations_too_small_for_float16_are_no_false_alarm(tmp_path, type_name):
    def shrink(weights):
        weights["model.layers.0.post_attention_layernorm.weight"] *= 2e-3

    api.convert(write_checkpoint(tmp_path / "m", change=shrink), tmp_path / "m.gguf", type=type_name)
    with LlamaCppBackend(open_model(tmp_path / "m.gguf")) as engine:
        assert np.abs(engine.trace(TOKEN_IDS)["blk.0.act"]).mean() < 1e-5
        assert wrong_taps(engine) == []


def test_activations_of_one_sign_are_no_doubt_in_a_type_with_minima(tmp_path):
    """The kernel's two large sums then nearly cancel, as after GPT-2's GELU."""

    def lift(weights):
        for role in ("gate", "up"):
            weights[f"model.layers.0.mlp.{role}_proj.bias"] += 20

    sizes = {"hidden_size": 256, "intermediate_size": 8192, "num_hidden_layers": 1}
    api.convert(
        write_checkpoint(tmp_path / "m", change=lift, mlp_bias=True, **sizes), tmp_path / "m.gguf", type="q4_k_s"
    )
    with LlamaCppBackend(open_model(tmp_path / "m.gguf")) as engine:
        assert engine.model.weights.lazy["blk.0.ffn_out"].stored.type in ("Q4_K", "Q5_K")
        assert wrong_taps(engine) == []
