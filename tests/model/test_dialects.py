import numpy as np
import pytest

from logitproof import api
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.gguf_writer import PendingTensor, typed, write_gguf
from logitproof.model.dialects import as_text_model
from tests.headlines import verdicts
from tests.tiny import places, rewrite_gguf, warned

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
    assert (verdicts(result), warned(result)[0]) == ("engine: pass; file: not checked", ("file", "metadata"))
    assert "gemma3.rope.scaling.factor = 8.0" in result.warnings[0].detail


def as_ollama_writes(path, out, architecture=None, keys=None, names=None, encoder=False):
    """`keys` maps the file's own settings to those that Ollama stores, and `names` replaces parts of tensors' names."""
    file = read_gguf(path)
    old = file.metadata["general.architecture"]
    own = {key.removeprefix(f"{old}."): value for key, value in file.metadata.items() if key.startswith(f"{old}.")}
    own |= (keys(own) if keys else {}) | ({"vision.block_count": 1} if encoder else {})
    fields = {key: field for key, field in file.fields.items() if not key.startswith(f"{old}.")}
    fields |= {f"{architecture or old}.{key}": typed(value) for key, value in own.items() if value is not None}
    tensors = (
        [PendingTensor("v.blk.0.attn_q.weight", "F32", (4, 4), np.ones((4, 4), np.float32).copy)] if encoder else []
    )
    for name, tensor in file.tensors.items():
        part = next((part for part in names or {} if part in name), None)
        tensors.append(PendingTensor.copy_of(name.replace(part, names[part]) if part else name, tensor))
    write_gguf(out, fields | {"general.architecture": typed(architecture or old)}, tensors)
    return out


def qwen35_keys(own):
    heads = [0 if flag else own["attention.head_count_kv"] for flag in own["attention.recurrent_layers"]]
    return {"attention.head_count_kv": heads, "rope.dimension_sections": own["rope.dimension_sections"][:3]}


def glm_keys(own):
    head = {
        "attention.key_length": own["attention.key_length_mla"],
        "attention.key_length_mla": own["attention.key_length"],
    }
    return {"attention.head_count_kv": own["attention.head_count"], **head}


GPT_OSS_NAMES = {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"}
DIALECTS = {
    "gpt-oss": {
        "architecture": "gptoss",
        "keys": lambda _: {"expert_feed_forward_length": None},
        "names": GPT_OSS_NAMES,
    },
    "lfm2": {"keys": lambda _: {"feed_forward_length": 12288}, "names": {"token_embd_norm": "output_norm"}},
    "qwen35": {"keys": qwen35_keys, "names": {"ssm_dt.bias": "ssm_dt"}},
    "gemma4": {"encoder": True},
    "olmo3": {"architecture": "olmo3"},
    "nemotron-h-moe": {"names": {"ffn_latent_down": "ffn_latent_in", "ffn_latent_up": "ffn_latent_out"}},
    "ministral3": {
        "keys": lambda own: {
            "attention.temperature_scale": None,
            "rope.scaling_beta": own["attention.temperature_scale"],
        }
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DIALECTS)
def test_each_of_ollamas_dialects_is_its_source_and_loads(tmp_path, pairs, ids_file, name):
    pair = "gpt-oss-yarn" if name == "gpt-oss" else name
    path = as_ollama_writes(pairs / f"{pair}.gguf", tmp_path / "m.gguf", **DIALECTS[name])
    result = api.verify(path, source=pairs / f"{pair}.gguf", engine="none", prompts=ids_file)
    assert (result.verdict, warned(result)) == ("pass", [("file", "metadata")])
    assert "Ollama's dialect" in result.warnings[0].detail


@pytest.mark.slow
def test_ollamas_glm_states_the_size_of_a_head_where_llama_cpp_has_the_latent_one(tmp_path, pairs):
    path = as_ollama_writes(pairs / "glm4-flash.gguf", tmp_path / "m.gguf", "glm4moelite", glm_keys)
    expected, found = (read_gguf(pairs / "glm4-flash.gguf").metadata, as_text_model(read_gguf(path)).metadata)
    # Only in the published model are a head's values as long as its keys.
    assert found == expected | {"deepseek2.attention.value_length_mla": expected["deepseek2.attention.key_length_mla"]}


@pytest.mark.slow
def test_a_repaired_file_stays_in_ollamas_dialect(tmp_path, pairs):
    sound = as_ollama_writes(pairs / "gpt-oss-yarn.gguf", tmp_path / "sound.gguf", **DIALECTS["gpt-oss"])
    changes = {"gptoss.rope.freq_base": 1e3}, {"blk.0.attn_out.weight": lambda values: 2 * values}
    api.repair(rewrite_gguf(sound, tmp_path / "m.gguf", *changes), tmp_path / "out.gguf", source=pairs / "gpt-oss-yarn")
    expected, found = read_gguf(sound), read_gguf(tmp_path / "out.gguf")
    assert {key: value for key, value in found.metadata.items() if "repair" not in key} == expected.metadata
    assert list(found.tensors) == list(expected.tensors)
    assert all(np.array_equal(each.raw(), expected.tensors[name].raw()) for name, each in found.tensors.items())


def test_a_lost_key_or_a_stray_tensor_does_not_make_a_file_ollamas(tmp_path, from_ollama, ids_file):
    for changes in ({"keys": {"gemma3.attention.layer_norm_rms_epsilon": None}}, {"tensors": {"v.x": np.ones(8)}}):
        path = rewrite_gguf(from_ollama[0], tmp_path / "m.gguf", **changes)
        result = api.verify(path, source=from_ollama[0], engine="none", prompts=ids_file)
        assert (places(result), warned(result)) == ([("file", "metadata", None)], [])
