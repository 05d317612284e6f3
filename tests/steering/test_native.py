import numpy as np
import pytest

from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.errors import InputError
from logitproof.formats.vectors import ATTENTION_WRITER, FFN_WRITER, RESIDUAL, Vector
from logitproof.model.model import open_model
from logitproof.steering.native import NativeSteerable
from tests.tiny import TOKEN_IDS

PROMPTS = [TOKEN_IDS, TOKEN_IDS[3:9], TOKEN_IDS[10:16]]


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "qwen3_moe", "gpt2", "lfm2", "deepseek_v3"])
@pytest.mark.parametrize(
    ("hook", "tap", "mode"),
    [(RESIDUAL, "resid_post", "add"), (FFN_WRITER, "ffn_out", "project"), (ATTENTION_WRITER, "attn_out", "add")],
)
def test_capture_probe_and_cached_generation_equal_edits_to_numpy(family_checkpoint, model_type, hook, tap, mode):
    model = open_model(family_checkpoint(model_type))
    steerable, reference, tap = NativeSteerable(model), NumpyBackend(model), f"blk.1.{tap}"
    values = np.random.default_rng(0).normal(size=model.extent.width).astype(np.float32)
    unit = values / np.linalg.norm(values)
    edits = {tap: (lambda x: x + 0.7 * values) if mode == "add" else (lambda x: x - 0.7 * np.outer(x @ unit, unit))}

    def greedy(prompt):
        for _ in range(4):
            prompt = [*prompt, reference.trace(prompt, ["logits"], edits)["logits"][-1].argmax()]
        return prompt[-4:]

    traces = [reference.trace(prompt, [tap, "logits"], edits) for prompt in PROMPTS]
    steerable.bind(Vector({1: values}, mode, hook, 0.7))
    np.testing.assert_allclose(steerable.capture(PROMPTS, hook, [1])[1][:, 0], [t[tap][-1] for t in traces], atol=5e-5)
    np.testing.assert_allclose(steerable.probe(PROMPTS), [t["logits"][-1] for t in traces], atol=5e-5)
    expected = [greedy(prompt) for prompt in PROMPTS]
    assert steerable.generate(PROMPTS, 4, ()) == expected
    assert steerable.generate(PROMPTS[:1], 4, expected[0][:1]) == [[]]


@pytest.mark.usefixtures("either_product")
def test_one_prompt_is_generated_without_a_vector(checkpoint):
    model = open_model(checkpoint)
    (made,) = NativeSteerable(model).generate([TOKEN_IDS], 3, ())
    logits = NumpyBackend(model).trace([*TOKEN_IDS, *made[:-1]], ["logits"])["logits"]
    assert made == logits[-3:].argmax(axis=1).tolist()


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ([Vector({2: np.ones(64)})], "blocks 1 to 1"),
        ([Vector({1: np.ones(128)})], "another model: its width is 128"),
        ([Vector({1: np.ones(64)}, alpha=np.nan)], "finite"),
        ([Vector({1: np.zeros(64)}, "project")], "is zero"),
        ([Vector({1: np.ones(64)}, "project"), Vector({1: np.ones(64)})], "cannot be combined"),
    ],
)
def test_a_vector_that_does_not_fit_is_refused(checkpoint, vectors, message):
    with pytest.raises(InputError, match=message):
        NativeSteerable(open_model(checkpoint)).bind(*vectors)
