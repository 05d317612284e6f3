import signal
from dataclasses import replace

import numpy as np
import pytest

from logitproof import api
from logitproof.backends.llamacpp.backend import LlamaCppBackend
from logitproof.backends.torch_backend import TorchBackend
from logitproof.backends.transformers_backend import TransformersBackend
from logitproof.checks.probes import Probes
from logitproof.checks.verify import verify_legs
from logitproof.errors import EngineError, LogitproofError
from logitproof.model.model import open_model
from tests.tiny import TOKEN_IDS, assigned, places, rewrite_gguf, write_checkpoint

PROBES = Probes([], {"ids": TOKEN_IDS})


def judged(engine):
    with engine:
        return verify_legs(engine.model, None, engine, PROBES)


@pytest.mark.parametrize("engine", ["llamacpp", "numpy", "torch", "transformers"])
def test_without_a_source_only_the_engine_is_claimed(converted, engine):
    result = api.verify(converted(), engine=engine)
    assert (result.verdict, result.headline) == ("pass", "engine: pass; file: not checked")
    assert result.not_checked[0].startswith("The file")
    assert result.metrics["engine.steps"] == 37 * 6
    # Zero would mean that a backend was compared with itself.
    assert 0 < result.metrics["engine.max_logprob_error"] < 1e-4


def test_two_faults_planted_in_transformers_are_found_as_two_and_nothing_else(checkpoint):
    engine = TransformersBackend(open_model(checkpoint))
    engine.network.model.layers[0].input_layernorm.variance_epsilon = 1e-6
    engine.network.model.layers[1].self_attn.scaling *= 1.001
    result = judged(engine)
    assert result.headline == "engine: fail; file: not checked"
    assert places(result) == [("engine", "unknown", "blk.0.attn_norm"), ("engine", "unknown", "blk.1.scores")]


@pytest.mark.parametrize(
    ("change", "tap", "position"),
    [
        ({"rope_base": 50100.0}, "blk.0.q_rope", 1),
        ({"causal": False}, "blk.0.scores", 0),
        ({"head_map": (0, 1, 0, 1)}, "blk.0.scores", 0),
    ],
)
def test_an_engine_that_computes_another_spec_is_placed_exactly(checkpoint, change, tap, position):
    model = open_model(checkpoint)

    class Misreads(TorchBackend):
        def _forward(self, *arguments):
            TorchBackend(replace(model, spec=replace(model.spec, **change)))._forward(*arguments)

    first = judged(Misreads(model)).findings[0]
    assert (first.blame, first.layer, first.tap, first.position) == ("engine", 0, tap, position)


def test_an_overflowing_float16_cache_is_the_engines_fault(tmp_path):
    def enlarge(weights):
        weights["model.layers.1.self_attn.v_proj.weight"] *= 1e6

    api.convert(write_checkpoint(tmp_path / "m", change=enlarge), tmp_path / "m.gguf")
    model = open_model(tmp_path / "m.gguf")
    assert judged(LlamaCppBackend(model, "f32")).verdict == "pass"
    assert places(judged(LlamaCppBackend(model, "f16"))) == [("engine", "unknown", "blk.1.context")]


@pytest.mark.parametrize(("tensor", "tap"), [("token_embd.weight", "embed"), ("blk.1.ffn_up.weight", "blk.1.up")])
def test_a_nan_weight_is_the_files_fault_even_if_no_prompt_uses_it(tmp_path, converted, ids_file, tensor, tap):
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", tensors={tensor: assigned((-1, 0), np.nan)})
    result = api.verify(path, prompts=ids_file)
    assert (result.verdict, places(result)) == ("fail", [("file", "nonfinite", tap)])


def test_an_engine_that_differs_when_untapped_does_not_pass(converted):
    class Shy(LlamaCppBackend):
        def logits(self, token_ids, start=None):
            return super().logits(token_ids) * 1.01

    result = judged(Shy(open_model(converted())))
    assert (result.verdict, result.findings) == ("inconclusive", [])


def test_a_fault_smaller_than_8_bit_rounding_does_not_pass(converted):
    class Overstates(LlamaCppBackend):
        def _forward(self, token_ids, visit, *arguments):
            super()._forward(token_ids, lambda tap, x: visit(tap, x * 1.001 if tap == "logits" else x), *arguments)

    result = judged(Overstates(open_model(converted("q8_0"))))
    assert result.verdict == "inconclusive"
    assert any("from logits on" in line for line in result.not_checked)


def test_a_file_that_llama_cpp_refuses_is_a_finding_with_its_reason(tmp_path, converted, ids_file):
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", {"tokenizer.ggml.pre": "nonesuch"})
    (found,) = api.verify(path, prompts=ids_file).findings
    assert "unknown pre-tokenizer type: 'nonesuch'" in found.detail
    with pytest.raises(EngineError, match="nonesuch"):
        api.verify(path)


def test_an_abort_inside_llama_cpp_is_a_finding(tmp_path, converted, ids_file):
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", {"tokenizer.ggml.tokens": assigned(10, "!")})
    result = api.verify(path, prompts=ids_file)
    assert result.verdict == "fail"
    assert "crashed with SIGABRT" in result.findings[0].detail


def test_being_killed_by_the_system_is_not_held_against_the_engine(converted):
    engine = LlamaCppBackend(open_model(converted()))
    engine.logits([1])
    engine.worker.process.send_signal(signal.SIGKILL)
    with pytest.raises(LogitproofError, match="stopped by SIGKILL"):
        judged(engine)
