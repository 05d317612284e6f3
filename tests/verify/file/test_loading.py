import os
import shutil
import sys
from pathlib import Path
from random import Random

import pytest
from gguf import GGUFValue, GGUFValueType

from benchmarks.unloadable import WAYS, Mutation, is_right, mutations, outcomes, without_llamacpp
from logitproof import api
from logitproof.contract.pairs.sources import CONFIGS
from logitproof.engines.llamacpp import loading
from tests.tiny import needs_program, places, rewrite_gguf, warned

SEED = int(os.environ.get("LOGITPROOF_SEED", "0"))
METADATA = [("file", "metadata", None)]
INT32_KEY = "llama.context_length", GGUFValue(64, GGUFValueType.INT32)
FLOAT16_NORM = "blk.1.ffn_norm.weight", "F16"


@pytest.fixture
def without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)


@pytest.mark.parametrize("engine", ["none", "numpy", "llamacpp"])
@pytest.mark.parametrize("change", [INT32_KEY, FLOAT16_NORM], ids=["refused", "aborts in a token"])
def test_a_file_that_llama_cpp_does_not_run_is_at_fault_whatever_the_engine(
    tmp_path, checkpoint, converted, ids_file, engine, change
):
    path = Mutation(converted(), *change).write(tmp_path / "m.gguf")
    result = api.verify(path, source=checkpoint if engine == "none" else None, engine=engine, prompts=ids_file)
    assert places(result) == METADATA
    assert change[0] in result.findings[0].detail


@pytest.mark.parametrize(("tensor", "cause"), [("output.weight", "output_head"), ("blk.0.exp_probs_b.bias", "router")])
def test_a_lost_tensor_that_is_named_by_its_effect_is_not_reported_twice(
    tmp_path, family_checkpoint, ids_file, tensor, cause
):
    api.convert(source := family_checkpoint("minimax_m2"), tmp_path / "whole.gguf")
    path = rewrite_gguf(tmp_path / "whole.gguf", tmp_path / "m.gguf", tensors={tensor: None})
    result = api.verify(path, source=source, engine="none", prompts=ids_file)
    assert [each.cause for each in result.findings] == [cause]


def test_allowing_the_finding_does_not_make_it_a_pass(tmp_path, converted, ids_file):
    path = Mutation(converted(), *INT32_KEY).write(tmp_path / "m.gguf")
    assert api.verify(path, engine="numpy", prompts=ids_file, allow="metadata").verdict == "inconclusive"


def test_a_family_without_a_reference_is_loaded_too(tmp_path, granite, ids_file):
    path = Mutation(granite[1], *FLOAT16_NORM).write(tmp_path / "m.gguf")
    assert places(api.verify(path, source=granite[1], engine="none", prompts=ids_file)) == METADATA


@pytest.mark.parametrize("engine", ["none", "llamacpp"])
def test_the_weights_are_loaded_once(checkpoint, converted, ids_file, monkeypatch, engine):
    loads, path_to_load = [], loading.path_to_load

    def counted(file, vocabulary_only):
        loads.append(vocabulary_only)
        return path_to_load(file, vocabulary_only=vocabulary_only)

    monkeypatch.setattr(loading, "path_to_load", counted)
    assert api.verify(converted(), source=checkpoint, engine=engine, prompts=ids_file).verdict == "pass"
    assert loads.count(False) == 1


@pytest.mark.parametrize(
    ("change", "verdict"),
    [(("general.type",), "pass"), (INT32_KEY, "fail"), (FLOAT16_NORM, "fail"), (("output.weight", "I32"), "fail")],
)
def test_with_no_llama_cpp_the_file_is_compared_with_our_converters(
    tmp_path, checkpoint, converted, ids_file, change, verdict
):
    path = Mutation(converted(), *change).write(tmp_path / "m.gguf")
    with without_llamacpp():
        result = api.verify(path, source=checkpoint, engine="none", prompts=ids_file)
    assert (result.verdict, METADATA[0] in places(result)) == (verdict, verdict == "fail")
    assert any("Loading the file in llama.cpp was not tried" in line for line in result.not_checked)


@pytest.mark.slow
@needs_program("llama-server")
@pytest.mark.parametrize("given", ["on the PATH", "as the engine"])
def test_without_the_extra_another_llama_cpp_is_asked(
    tmp_path, checkpoint, converted, ids_file, without_the_extra, given
):
    engine = "none" if given == "on the PATH" else Path(shutil.which("llama-server")).parents[1]
    sound = api.verify(converted(), source=checkpoint, engine=engine, prompts=ids_file)
    assert (sound.verdict, warned(sound)) == ("pass", [])
    assert not any("not tried" in line for line in sound.not_checked)
    for change, complaint in ((INT32_KEY, "has wrong type"), (FLOAT16_NORM, "unsupported types")):
        path = Mutation(converted(), *change).write(tmp_path / "m.gguf")
        result = api.verify(path, source=checkpoint, engine=engine, prompts=ids_file)
        assert places(result) == METADATA
        assert complaint in result.findings[0].detail


@pytest.mark.slow
@needs_program("llama-server")
def test_an_older_llama_cpp_on_the_path_does_not_fail_a_sound_file(pairs, ids_file, without_the_extra):
    for name in ("deepseek4", "nemotron-h-moe-mtp"):
        assert (
            api.verify(pairs / f"{name}.gguf", source=pairs / name, engine="none", prompts=ids_file).verdict == "pass"
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama", ("llama.context_length",)),
        ("llama", ("blk.0.ffn_norm.weight", "Q8_0")),
        ("llama", ("output_norm.weight", "I32")),
        ("nemotron-h-moe", ("blk.0.ssm_norm.weight", "Q8_0")),
        ("nemotron-h", ("nemotron_h.rope.scaling.finetuned", GGUFValue(0, GGUFValueType.UINT32))),
        ("gemma4-unified", ("rope_freqs.weight", "F64")),
        ("qwen35-mtp", ("qwen35.nextn_predict_layers",)),
        ("gemma4", ("gemma4.attention.value_length_swa",)),
    ],
)
def test_a_file_that_once_passed_crashed_or_stayed_broken(tmp_path, pairs, name, change):
    found = outcomes(Mutation(pairs / f"{name}.gguf", *change), tmp_path)
    assert found == dict.fromkeys(WAYS, "fail") | {"repair": "loads"}


@pytest.mark.slow
@pytest.mark.parametrize("name", Random(SEED).sample(list(CONFIGS), 12))
def test_no_file_passes_that_llama_cpp_refuses_and_repair_makes_it_load(tmp_path, pairs, name):
    """Tries one refused file of some pairs. LOGITPROOF_SEED draws others, and benchmarks/unloadable.py tries all."""
    changes = list(mutations(pairs / f"{name}.gguf", SEED))
    Random(f"{SEED} {name}").shuffle(changes)
    mutation, found = next((each, found) for each in changes if (found := outcomes(each, tmp_path)))
    assert is_right(mutation, found), f"{mutation}: {found}"
