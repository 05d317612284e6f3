import json
import shutil
import sys
import tracemalloc

import pytest
import safetensors.torch
import torch
import transformers

from logitproof import api
from logitproof.families import MODEL_TYPES
from logitproof.formats.gguf_reader import read_gguf
from logitproof.graph import weights
from tests.headlines import verdicts, verdicts_but_for_experts
from tests.tiny import (
    SOUND_PAIRS,
    edit_json,
    places,
    quantized,
    quick_only,
    rewrite_gguf,
    warned,
    write_checkpoint,
    write_jsonl,
)

BOTH_PASS = "engine: pass; file: pass"


@pytest.fixture(scope="module")
def past_the_window(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("prompts") / "ids.jsonl", {"token_ids": list(range(40, 80))})


@pytest.mark.parametrize("name", SOUND_PAIRS)
def test_llama_cpps_own_conversions_pass_as_they_are_and_quantized(tmp_path, pairs, past_the_window, name):
    assert verdicts_but_for_experts(api.verify(pairs / f"{name}.gguf", source=pairs / name)) == BOTH_PASS
    # llama.cpp's quantizer takes no file with MXFP4 experts.
    types = {"deepseek4": (), "llama": ("f16", "bf16", "q8_0", "q4_0"), "gemma3": ("f16", "bf16", "q4_0")}
    for type_name in types.get(name, ("q4_0",)):
        path = quantized(pairs / f"{name}.gguf", tmp_path / "m.gguf", type_name)
        assert verdicts_but_for_experts(api.verify(path, source=pairs / name, prompts=past_the_window)) == BOTH_PASS, (
            type_name
        )


@pytest.mark.parametrize("type_name", ["f32", "q4_0"])
def test_llama_cpp_is_blamed_for_ignoring_phi3s_window(tmp_path, pairs, past_the_window, type_name):
    path = quantized(pairs / "phi3-window.gguf", tmp_path / "m.gguf", type_name)
    result = api.verify(path, source=pairs / "phi3-window", prompts=past_the_window)
    assert verdicts(result) == "engine: fail; file: pass"
    assert places(result) == [("engine", "sliding_window", "blk.0.scores")]
    assert result.findings[0].kl > 0.1


@pytest.mark.parametrize(
    ("name", "blame", "cause"), [("gpt-oss-yarn", "engine", "rope_scaling"), ("gptneox-base", "file", "rope_base")]
)
def test_what_llama_cpp_or_its_converter_gets_wrong_is_blamed_on_that_side(pairs, past_the_window, name, blame, cause):
    result = api.verify(pairs / f"{name}.gguf", source=pairs / name, prompts=past_the_window)
    assert places(result) == [(blame, cause, "blk.0.q_rope")]


@pytest.mark.parametrize("model_type", quick_only(MODEL_TYPES, "qwen3_moe"))
def test_our_conversion_of_each_family_passes(tmp_path, family_checkpoint, past_the_window, model_type):
    api.convert(family_checkpoint(model_type), tmp_path / "m.gguf", type="q8_0")
    result = api.verify(tmp_path / "m.gguf", source=family_checkpoint(model_type), prompts=past_the_window)
    assert verdicts_but_for_experts(result) == BOTH_PASS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrapper", "model_type", "prefix"),
    [
        ("gemma3", "gemma3_text", "language_model.model."),
        ("mistral3", "mistral", "model.language_model."),
        ("qwen3_5", "qwen3_5_text", "model.language_model."),
        ("gemma4", "gemma4_text", "model.language_model."),
    ],
)
def test_the_text_model_is_found_inside_a_multimodal_checkpoint(
    tmp_path, family_checkpoint, ids_file, wrapper, model_type, prefix
):
    text = family_checkpoint(model_type)
    whole = shutil.copytree(text, tmp_path / "whole")
    config = json.loads((text / "config.json").read_text())
    (whole / "config.json").write_text(json.dumps({"model_type": wrapper, "text_config": config}))
    tensors = safetensors.torch.load_file(text / "model.safetensors")
    tensors = {name.replace("model.", prefix, 1): values for name, values in tensors.items()}
    safetensors.torch.save_file(tensors | {"vision_tower.patches": torch.ones(3)}, whole / "model.safetensors")
    hashes = {api.convert(source, tmp_path / "m.gguf").details["sha256"] for source in (text, whole)}
    result = api.verify(tmp_path / "m.gguf", source=whole, prompts=ids_file)
    assert (len(hashes), verdicts(result)) == (1, BOTH_PASS)
    assert any("image encoder" in line for line in result.not_checked)


def test_a_sentencepiece_vocabulary_may_come_as_tokenizer_json_alone(tmp_path, family_checkpoint, ids_file):
    source = shutil.copytree(family_checkpoint("mistral"), tmp_path / "m")
    api.convert(source, tmp_path / "from_model.gguf")
    edit_json(source / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    transformers.AutoTokenizer.from_pretrained(source).backend_tokenizer.save(str(source / "tokenizer.json"))
    (source / "tokenizer.model").unlink()
    api.convert(source, tmp_path / "m.gguf")
    result = api.verify(tmp_path / "m.gguf", source=source, engine="none", prompts=ids_file)
    assert result.verdict == "pass"
    assert any("give the same token ids" in line for line in result.summary)


def test_only_a_sound_files_distance_is_called_quantization_loss(verify_changed):
    sound = verify_changed(type_name="q8_0").summary
    assert "21 tensors compared, all match" in sound[1]
    assert any(line.startswith("Quantization loss: mean KL") for line in sound)
    wrong = verify_changed({"llama.rope.freq_base": 100.0}, type_name="q8_0").summary
    assert any(line.startswith("The file's forward pass first differs at") for line in wrong)
    assert "Quantization loss" not in str(wrong)


@pytest.mark.slow
def test_neither_model_is_held_in_memory(tmp_path, monkeypatch, ids_file):
    source = write_checkpoint(tmp_path / "m", hidden_size=256, intermediate_size=1024, num_hidden_layers=16)
    api.convert(source, tmp_path / "m.gguf", type="bf16")
    monkeypatch.setattr(weights, "KEPT_BYTES", 0)
    tracemalloc.start()
    result = api.verify(tmp_path / "m.gguf", source=source, prompts=ids_file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert verdicts(result) == BOTH_PASS
    assert peak < (tmp_path / "m.gguf").stat().st_size


def test_a_window_that_a_trace_is_too_short_to_reach_is_a_warning(tmp_path, family_checkpoint):
    api.convert(source := family_checkpoint("gemma2"), path := tmp_path / "m.gguf")
    window = json.loads((source / "config.json").read_text())["sliding_window"]
    bos = read_gguf(path).metadata["tokenizer.ggml.bos_token_id"]
    for tokens, warnings in ((window, [("engine", "sliding_window")]), (window + 1, [])):
        prompts = write_jsonl(tmp_path / "p.jsonl", {"token_ids": [bos, *range(41, 40 + tokens)]})
        api.trace(path, tmp_path / "t.npz", backend="torch", prompts=prompts)
        result = api.verify(path, engine=tmp_path / "t.npz")
        assert (result.verdict, warned(result)) == ("pass", warnings)


def test_without_the_extra_it_does_what_it_can_and_never_passes_the_engine(
    tmp_path, monkeypatch, checkpoint, converted
):
    path = converted()
    wrong = rewrite_gguf(path, tmp_path / "m.gguf", {"llama.rope.freq_base": 1e4})
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    for source, file_verdict in ((checkpoint, "pass"), (None, "not checked")):
        result = api.verify(path, source=source)
        assert (verdicts(result), result.exit_code) == (f"engine: inconclusive; file: {file_verdict}", 3)
        assert "pip install llama-cpp-python" in result.as_dict()["inconclusive_because"]
    assert api.verify(wrong, source=checkpoint).findings[0].cause == "rope_base"
    assert api.verify(wrong, source=path).findings[0].cause == "rope_base"
    assert api.verify(path, source=checkpoint, engine="none").verdict == "pass"
    assert api.verify(path, engine="torch").verdict == "pass"
