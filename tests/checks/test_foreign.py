import gguf
import numpy as np
import pytest

from logitproof import api
from logitproof.errors import InputError
from logitproof.formats.gguf_reader import read_gguf
from tests.tiny import CONFIG, assigned, edit_json, quantized, rewrite_gguf, write_checkpoint


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """Granite is Llama with four multipliers, so its GGUF can be made from Llama's."""
    source = write_checkpoint(tmp_path_factory.mktemp("granite") / "source")
    api.convert(source, llama := source.with_name("llama.gguf"))
    scales = {"embedding_scale": 3.0, "residual_scale": 0.5, "attention.scale": 0.2, "logit_scale": 2.0}
    old = {key: value for key, value in read_gguf(llama).metadata.items() if key.startswith("llama.")}
    keys = {key.removeprefix("llama."): value for key, value in old.items()} | scales
    renamed = dict.fromkeys(old) | {f"granite.{key}": value for key, value in keys.items()}
    path = rewrite_gguf(llama, source.with_name("granite.gguf"), renamed | {"general.architecture": "granite"})
    multipliers = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
    named = {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
    edit_json(source / "config.json", **named, **multipliers, logits_scaling=2.0)
    return source, path


def test_a_sound_file_passes_and_what_was_not_seen_is_listed(granite, ids_file):
    result = api.verify(granite[1], source=granite[0], prompts=ids_file)
    assert result.headline == "engine: pass; file: pass"
    assert result.metrics["engine.steps"] == CONFIG["num_hidden_layers"] + 1
    assert result.not_checked[0].startswith("The steps inside a block")


def test_quantized_or_without_a_source_it_is_inconclusive(tmp_path, granite, ids_file):
    coarse = quantized(granite[1], tmp_path / "m.gguf", "q4_0")
    assert api.verify(coarse, source=granite[0], prompts=ids_file).verdict == "inconclusive"
    assert api.verify(granite[1], prompts=ids_file).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("keys", "tensors", "cause", "layer"),
    [
        ({"granite.rope.freq_base": 1e4}, {}, "rope_base", 0),
        ({"granite.residual_scale": 0.51}, {}, "tensor_scaled", 0),
        ({"granite.logit_scale": 2.1}, {}, "unknown", None),
        ({"tokenizer.ggml.pre": "gpt-2"}, {}, "pretokenizer", None),
        ({}, {"blk.1.attn_q.weight": np.flipud}, "unknown", 1),
        ({}, {"blk.1.ffn_up.weight": assigned((0, 0), np.nan)}, "nonfinite", 1),
        ({}, {"token_embd.weight": assigned(319, 0)}, "tensor_corrupt", None),
    ],
)
def test_a_fault_is_found(tmp_path, granite, ids_file, keys, tensors, cause, layer):
    path = rewrite_gguf(granite[1], tmp_path / "m.gguf", keys, tensors)
    result = api.verify(path, source=granite[0], prompts=ids_file)
    assert [(found.blame, found.cause, found.layer) for found in result.findings] == [("file", cause, layer)]


def test_only_llama_cpp_is_judged_without_a_reference(granite):
    with pytest.raises(InputError, match=r"Only llama\.cpp"):
        api.verify(granite[1], source=granite[0], engine="numpy")


@pytest.mark.parametrize("name", ["granite", "olmo2", "qwen35"])
def test_llama_cpps_own_conversions_pass_and_never_fail_when_quantized(tmp_path, pairs, ids_file, name):
    assert gguf.GGUFReader(pairs / f"{name}.gguf").fields["general.architecture"].contents() == name
    for type_name, verdict in (("f32", "pass"), ("f16", "pass"), ("q8_0", "inconclusive"), ("q4_0", "inconclusive")):
        path = quantized(pairs / f"{name}.gguf", tmp_path / "m.gguf", type_name)
        assert api.verify(path, source=pairs / name, prompts=ids_file).verdict == verdict, type_name
