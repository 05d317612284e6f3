import numpy as np
import pytest

from logitproof import api
from tests.tiny import rewrite_gguf, warned

ASSUMED = [
    "attention.layer_norm_rms_epsilon",
    "rope.freq_base",
    "rope.freq_base_swa",
    "rope.scaling.type",
    "rope.scaling.factor",
]


@pytest.fixture
def from_ollama(tmp_path, family_checkpoint):
    """A Gemma 3 with the settings that Ollama assumes, as we convert it and as Ollama stores it."""
    api.convert(family_checkpoint("gemma3_text"), tmp_path / "own.gguf")
    usual = {
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "gemma3.rope.freq_base_swa": 1e4,
        "gemma3.context_length": 131072,
    }
    plain = rewrite_gguf(tmp_path / "own.gguf", tmp_path / "plain.gguf", usual)
    keys = dict.fromkeys(f"gemma3.{key}" for key in [*ASSUMED, "vocab_size"]) | {
        "gemma3.vision.block_count": 1,
        "tokenizer.ggml.tokens": lambda tokens: [*tokens, "<image_soft_token>"],
        "tokenizer.ggml.scores": lambda scores: [*scores, 0.0],
        "tokenizer.ggml.token_type": lambda types: [*types, 3],
        "tokenizer.chat_template": None,
    }
    encoder = {"v.blk.0.attn_q.weight": np.ones((4, 4)), "mm.mm_soft_emb_norm.weight": np.ones(4)}
    return plain, rewrite_gguf(plain, tmp_path / "ollama.gguf", keys, encoder)


def test_ollamas_gemma3_is_the_model_that_ollama_runs(from_ollama):
    expected, actual = (api.open_model(path).trace([5, 9, 200, 31])["logits"] for path in from_ollama)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.slow
def test_llama_cpp_is_judged_on_it_and_the_assumptions_are_a_warning(from_ollama, ids_file):
    result = api.verify(from_ollama[1], prompts=ids_file)
    assert (result.headline, warned(result)[0]) == ("engine: pass; file: not checked", ("file", "metadata"))
    assert "gemma3.rope.scaling.factor = 8.0" in result.warnings[0].detail
