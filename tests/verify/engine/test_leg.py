import signal
from dataclasses import replace

import numpy as np
import pytest

from logitproof import api
from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import Probes
from logitproof.engines.torch_backend import TorchBackend
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.errors import LogitproofError
from logitproof.formats.gguf_reader import read_gguf
from logitproof.graph.rope import Rope
from logitproof.model.model import open_model
from logitproof.model.subject import Subject
from logitproof.verify.conclusion import conclude
from logitproof.verify.file.leg import compare_stored
from logitproof.verify.running import plan_with_steps, run_prompts
from tests.headlines import verdicts
from tests.tiny import TOKEN_IDS, assigned, places, rewrite_gguf, write_checkpoint

PROBES = Probes([], {"ids": TOKEN_IDS})


def judged(engine, allow=()):
    subject = Subject("m", engine.model, None, None, None)
    with engine:
        stored = compare_stored(subject, PROBES)
        plan = plan_with_steps(subject, NumpyBackend(engine.model), engine, PROBES, stored, allow)
        return conclude(run_prompts(subject, plan, PROBES, stored), engine.model.extent, allow=allow)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["llamacpp", "numpy", "torch", "transformers"])
def test_without_a_source_only_the_engine_is_claimed(converted, engine):
    result = api.verify(converted(), engine=engine)
    assert (result.verdict, verdicts(result)) == ("pass", "engine: pass; file: not checked")
    assert result.not_checked[0].startswith("The file")
    # llama.cpp also has four short runs, in which the two blocks' scores and probabilities are not shown.
    assert result.metrics["engine.steps"] == 37 * 6 + 33 * 4 * (engine == "llamacpp")
    # Zero would mean that a backend was compared with itself.
    assert 0 < result.metrics["engine.max_logprob_error"] < 1e-4


def test_two_faults_planted_in_transformers_are_found_as_two_and_nothing_else(checkpoint):
    engine = TransformersBackend(open_model(checkpoint))
    engine.network.model.layers[0].input_layernorm.variance_epsilon = 1e-6
    engine.network.model.layers[1].self_attn.scaling *= 1.001
    result = judged(engine)
    assert verdicts(result) == "engine: fail; file: not checked"
    assert places(result) == [
        ("engine", "norm_epsilon", "blk.0.attn_norm"),
        ("engine", "attention_scale", "blk.1.scores"),
    ]
    assert "The engine's epsilon is 1e-06." in result.findings[0].detail
    assert all(0 < found.kl < 1e-4 for found in result.findings)


@pytest.mark.parametrize(
    ("change", "cause", "tap", "position"),
    [
        ({"rope": Rope(base=50100.0, factors=(1.0,) * 8)}, "rope_base", "blk.0.q_rope", 1),
        ({"causal": False}, "causal_mask", "blk.0.scores", 0),
    ],
)
def test_an_engine_that_computes_other_settings_is_named_and_placed(checkpoint, change, cause, tap, position):
    model = open_model(checkpoint)

    class Misreads(TorchBackend):
        def _forward(self, *arguments):
            TorchBackend(model.with_settings(**change))._forward(*arguments)

    (found,) = judged(Misreads(model)).findings
    assert (found.blame, found.cause, found.layer, found.tap, found.position) == ("engine", cause, 0, tap, position)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "lfm2", "deepseek_v3"])
def test_each_mistake_that_an_operator_lists_is_named(family_checkpoint, model_type):
    model = open_model(family_checkpoint(model_type))
    steps = model.graph.by_stage[1] + model.graph.by_stage[model.graph.layers]
    mistakes = [(step, mistake) for step in steps for mistake in step.op.mistakes() if not mistake.reshapes]
    assert mistakes
    for step, mistake in mistakes:
        wrong = {mistake.fitted: 0.7 * mistake.guesses[0]} if mistake.fitted else mistake.settings
        engine = TorchBackend(model)
        engine._forward = TorchBackend(model.with_ops({step.tap: replace(step.op, **wrong)}))._forward
        (found,) = judged(engine).findings
        assert (found.cause, found.tap) == (mistake.cause, step.tap), mistake.claim


def test_an_overflowing_float16_cache_is_the_engines_fault(tmp_path):
    def enlarge(weights):
        weights["model.layers.1.self_attn.v_proj.weight"] *= 1e6

    api.convert(write_checkpoint(tmp_path / "m", change=enlarge), tmp_path / "m.gguf")
    model = open_model(tmp_path / "m.gguf")
    (found,) = judged(LlamaCppBackend(model, "f32")).findings
    assert (found.cause, "with a float16 cache" in found.detail) == ("overflow", True)
    assert places(judged(LlamaCppBackend(model, "f16"))) == [("engine", "overflow", "blk.1.context")]


def test_an_allowed_finding_does_not_end_the_runs_that_would_show_another(tmp_path):
    def enlarge(weights):
        weights["model.layers.1.self_attn.v_proj.weight"] *= 1e6

    api.convert(write_checkpoint(tmp_path / "m", change=enlarge), file := tmp_path / "m.gguf")
    other = read_gguf(rewrite_gguf(file, tmp_path / "other.gguf", {"llama.rope.freq_base": 1000.0}))
    for allow, cause in (([], "rope_base"), (["rope_base"], "overflow")):
        engine = LlamaCppBackend(open_model(file), "f32")
        engine.runner.file = other
        assert [found.cause for found in judged(engine, allow).findings] == [cause]


@pytest.mark.parametrize(("tensor", "tap"), [("token_embd.weight", "embed"), ("blk.1.ffn_up.weight", "blk.1.up")])
def test_a_nan_weight_is_the_files_fault_even_if_no_prompt_uses_it(tmp_path, converted, ids_file, tensor, tap):
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", tensors={tensor: assigned((-1, 0), np.nan)})
    result = api.verify(path, prompts=ids_file)
    assert (result.verdict, places(result)) == ("fail", [("file", "nonfinite", tap)])


def test_an_engine_that_differs_when_untapped_does_not_pass(converted):
    class Shy(LlamaCppBackend):
        def trace(self, token_ids, taps):
            return {tap: values * 1.01 for tap, values in super().trace(token_ids, taps).items()}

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
    for options in ({"prompts": ids_file}, {}, {"engine": "numpy"}):
        (found,) = api.verify(path, **options).findings
        assert (found.blame, found.cause) == ("file", "metadata")
        assert "unknown pre-tokenizer type: 'nonesuch'" in found.detail


def test_an_abort_inside_llama_cpp_is_a_finding(tmp_path, converted, ids_file):
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", {"tokenizer.ggml.tokens": assigned(10, "!")})
    result = api.verify(path, prompts=ids_file)
    assert result.verdict == "fail"
    assert "crashed with SIGABRT" in result.findings[0].detail


@pytest.mark.parametrize(("kind", "message"), [("SIGKILL", "stopped by SIGKILL"), ("SIGILL", "another processor")])
def test_the_systems_kill_or_a_wrong_build_is_not_held_against_the_engine(converted, kind, message):
    engine = LlamaCppBackend(open_model(converted()))
    engine.logits([1])
    engine.runner.worker.process.send_signal(signal.Signals[kind])
    with pytest.raises(LogitproofError, match=message):
        judged(engine)
