import subprocess

import numpy as np
import pytest

from logitproof import api
from logitproof.errors import InputError
from tests.adapters import convert_adapters, write_adapter
from tests.tiny import assigned, keys_of, needs_program, places, rewrite_gguf

pytestmark = pytest.mark.slow
ALL = ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj", "down_proj", "embed_tokens", "lm_head"]
CONFIGS = {
    "plain": {"target_modules": ALL, "r": 32},
    "rslora": {"use_rslora": True},
    "patterns": {"alpha_pattern": {"v_proj": 3}},
    "norms": {"modules_to_save": ["input_layernorm"]},
}
TYPES = ("f32", "f16", "bf16", "q8_0")
A, B, GATE = "blk.1.attn_q.weight.lora_a", "blk.1.attn_q.weight.lora_b", "blk.0.ffn_gate.weight.lora_"


@pytest.fixture(scope="module")
def folder(made_once, checkpoint):
    def write(path):
        adapters = [write_adapter(path / name, checkpoint, **config) for name, config in CONFIGS.items()]
        jobs = [(each, checkpoint, "f32") for each in adapters] + [(adapters[0], checkpoint, x) for x in TYPES[1:]]
        convert_adapters(path, *jobs)

    return made_once("adapter-files/all", write)


@pytest.mark.parametrize("type_name", TYPES)
def test_the_converters_file_passes(folder, type_name):
    result = api.verify(folder / f"plain-{type_name}.gguf", source=folder / "plain")
    assert (result.verdict, result.details["legs"]) == ("pass", {"engine": "not checked", "file": "pass"})
    assert result.metrics["file.tensors"] == 14


@pytest.mark.parametrize(
    ("keys", "tensors", "cause", "words"),
    [
        ({"adapter.lora.alpha": 8.1}, {}, "tensor_scaled", "1.012 times"),
        ({"adapter.lora.alpha": None}, {}, "tensor_scaled", "4 times"),
        ({"adapter.lora.alpha": 8}, {}, "metadata", "finite float32"),
        ({"adapter.type": None}, {}, "metadata", "should be 'lora'"),
        ({"general.architecture": "qwen2"}, {}, "metadata", "should be 'llama'"),
        ({}, {A: None, B: None}, "tensor_missing", "has no update for it"),
        ({}, {A: None}, "tensor_missing", "two factors"),
        ({}, {A: lambda values: values.T}, "metadata", "do not fit"),
        ({}, {B: assigned(5, 0)}, "tensor_corrupt", "1 of 64 rows"),
        ({}, {B: assigned(5, np.nan)}, "nonfinite", "NaN"),
        ({}, {B: lambda values: values[::-1]}, "unknown", "rows in another order"),
        ({}, {A: lambda values: values[::-1]}, "unknown", "another one"),
        ({}, {f"{GATE}a": np.ones((2, 64)), f"{GATE}b": np.ones((96, 2))}, "unknown", "another one"),
        ({}, {"blk.7.attn_q.weight.lora_a": np.ones((2, 64))}, "metadata", "no such tensor"),
        ({}, {"blk.0.attn_q.bias": np.ones(64)}, "metadata", "no factor"),
    ],
)
def test_each_fault_is_named(tmp_path, folder, keys, tensors, cause, words):
    changed = rewrite_gguf(folder / "plain-f16.gguf", tmp_path / "changed.gguf", keys, tensors)
    (found,) = api.verify(changed, source=folder / "plain").findings
    assert (found.cause, words in found.detail) == (cause, True), found.detail


def test_the_converter_ignores_rslora_and_the_remedy_mends_it(tmp_path, folder):
    (found,) = api.verify(folder / "rslora-f32.gguf", source=folder / "rslora").findings
    assert (found.cause, keys_of(found.remedy)) == ("tensor_scaled", {"adapter.lora.alpha": 16})
    mended = rewrite_gguf(folder / "rslora-f32.gguf", tmp_path / "mended.gguf", keys_of(found.remedy))
    assert api.verify(mended, source=folder / "rslora").verdict == "pass"


@pytest.mark.parametrize(("name", "cause"), [("patterns", "tensor_scaled"), ("norms", "tensor_missing")])
def test_what_an_adapters_gguf_cannot_hold_is_to_be_merged(folder, name, cause):
    result = api.verify(folder / f"{name}-f32.gguf", source=folder / name)
    assert {each[1] for each in places(result)} == {cause}
    assert "merge instead" in result.findings[0].remedy


def test_a_file_with_only_the_factors_lacks_a_resized_embedding(tmp_path, folder, checkpoint):
    resized = write_adapter(tmp_path / "resized", checkpoint, vocabulary=328, **CONFIGS["rslora"])
    (found,) = api.verify(folder / "rslora-f32.gguf", source=resized).findings
    assert (found.cause, "resizes the embedding" in found.detail) == ("tensor_missing", True)


def test_only_verify_takes_such_a_file_and_only_with_its_folder(tmp_path, folder, checkpoint):
    with pytest.raises(InputError, match="verify it with its PEFT folder as --source"):
        api.verify(folder / "plain-f32.gguf", source=checkpoint)
    with pytest.raises(InputError, match="this is an adapter"):
        api.repair(folder / "plain-f32.gguf", tmp_path / "out.gguf", source=folder / "plain")


@needs_program("llama-export-lora")
@pytest.mark.parametrize(
    ("base_type", "factors", "scale", "causes"),
    [("f32", "f32", 1, []), ("bf16", "f16", 1, []), ("f16", "f32", 0.8, ["tensor_scaled"])],
)
def test_llama_export_loras_output_is_judged(tmp_path, folder, converted, ids_file, base_type, factors, scale, causes):
    arguments = ["--lora-scaled", f"plain-{factors}.gguf:{scale}", "-m", converted(base_type), "-t", "1"]
    subprocess.run(["llama-export-lora", *arguments, "-o", tmp_path / "m"], cwd=folder, check=True, capture_output=True)
    result = api.verify(tmp_path / "m", source=folder / "plain", engine="none", prompts=ids_file)
    assert (result.verdict, [each.cause for each in result.findings]) == ("fail" if causes else "pass", causes)
