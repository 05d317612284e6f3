import gguf
import numpy as np
import pytest
import torch
import transformers

from logitproof import api
from logitproof.errors import InputError
from logitproof.formats.gguf_reader import read_gguf
from tests.headlines import verdicts
from tests.tiny import (
    CONFIG,
    as_architecture,
    assigned,
    edit_json,
    quantized,
    quick_only,
    rewrite_gguf,
    warned,
    write_checkpoint,
)


def test_a_sound_file_passes_and_what_was_not_seen_is_listed(granite, ids_file):
    result = api.verify(granite[1], source=granite[0], prompts=ids_file)
    assert verdicts(result) == "engine: pass; file: pass"
    assert result.details["pairs"]["the output of model.layers.1"] == "l_out-1 (ADD)"
    assert result.metrics["engine.steps"] > 10 * CONFIG["num_hidden_layers"]
    assert any(each.startswith("Faults within the rounding noise") for each in result.not_checked)


def test_quantized_it_passes_and_without_a_source_it_is_inconclusive(tmp_path, granite, ids_file):
    coarse = quantized(granite[1], tmp_path / "m.gguf", "q4_0")
    result = api.verify(coarse, source=granite[0], prompts=ids_file)
    assert (result.verdict, result.metrics["file.mean_kl"] > 10 * result.metrics["engine.mean_kl"]) == ("pass", True)
    assert api.verify(granite[1], prompts=ids_file).verdict == "inconclusive"


FAULTS = [
    ({"granite.rope.freq_base": 1e4}, {}, "rope_base", 0),
    ({}, {"blk.1.ffn_up.weight": assigned((0, 0), np.nan)}, "nonfinite", 1),
    ({"granite.residual_scale": 0.51}, {}, "tensor_scaled", 0),
    ({"granite.attention.causal": False}, {}, "causal_mask", 0),
    ({"granite.logit_scale": 2.1}, {}, "tensor_scaled", None),
    ({"tokenizer.ggml.pre": "gpt-2"}, {}, "pretokenizer", None),
    ({}, {"blk.1.attn_q.weight": np.flipud}, "rope_pairing", 1),
    ({}, {"token_embd.weight": assigned(319, 0)}, "tensor_corrupt", None),
]


@pytest.mark.parametrize(("keys", "tensors", "cause", "layer"), quick_only(FAULTS, *FAULTS[:2]))
def test_a_fault_is_found(tmp_path, granite, ids_file, keys, tensors, cause, layer):
    path = rewrite_gguf(granite[1], tmp_path / "m.gguf", keys, tensors)
    result = api.verify(path, source=granite[0], prompts=ids_file)
    assert [(found.blame, found.cause, found.layer) for found in result.findings] == [("file", cause, layer)]


@pytest.mark.slow
@pytest.mark.parametrize(("more", "causes"), [({}, []), ({"granite.logit_scale": 2.1}, ["tensor_scaled"])])
def test_an_allowed_setting_hides_no_other_fault(tmp_path, granite, ids_file, more, causes):
    path = rewrite_gguf(granite[1], tmp_path / "m.gguf", {"granite.rope.freq_base": 1e4} | more)
    result = api.verify(path, source=granite[0], prompts=ids_file, allow="rope_base")
    assert (result.exit_code, [found.cause for found in result.findings]) == (len(causes), causes)
    assert warned(result) == [("file", "rope_base")]


def test_only_llama_cpp_is_judged_without_a_reference(granite):
    with pytest.raises(InputError, match=r"can only be verified as a GGUF in llama\.cpp"):
        api.verify(granite[1], source=granite[0], engine="numpy")


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35", "deepseek2", "gpt-oss", "bert"])
def test_llama_cpps_own_conversions_pass_when_quantized(tmp_path, pairs, ids_file, name):
    path = quantized(pairs / f"{name}.gguf", tmp_path / "m.gguf", "q4_0")
    result = api.verify(path, source=pairs / name, prompts=ids_file, reference="transformers")
    assert (result.verdict, bool(result.details["pairs"])) == ("pass", True)


@pytest.mark.slow
def test_the_remedy_for_a_setting_names_its_key(tmp_path, granite, ids_file, mended):
    path = rewrite_gguf(granite[1], tmp_path / "changed.gguf", {"granite.residual_scale": 0.51})
    assert mended(api.verify(path, source=granite[0], prompts=ids_file), granite[0], "llamacpp").verdict == "pass"


def test_a_variant_of_a_native_family_takes_this_path_with_a_warning(tmp_path, converted, ids_file):
    source = write_checkpoint(tmp_path / "m", rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    result = api.verify(converted(), source=source, prompts=ids_file)
    assert (verdicts(result), warned(result)) == ("engine: pass; file: pass", [("file", "metadata")])
    assert api.verify(converted(), source=source, engine="numpy", prompts=ids_file).verdict == "inconclusive"


def test_a_source_that_transformers_cannot_load_leaves_the_blocks_unjudged(tmp_path, granite, ids_file):
    result = api.verify(granite[1], source=write_checkpoint(tmp_path / "m", model_type="unheard_of"), prompts=ids_file)
    assert (result.verdict, result.metrics["file.tensors_differing"]) == ("inconclusive", 0)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory, converted):
    """Its checkpoint stores each matrix transposed."""
    source = write_checkpoint(tmp_path_factory.mktemp("gpt2") / "source")
    torch.manual_seed(0)
    sizes = {"n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": 64, "bos_token_id": 1, "eos_token_id": 2}
    network = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=320, initializer_range=0.1, **sizes))
    network.save_pretrained(source)
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, 3), dict.fromkeys(read_gguf(converted()).tensors)
    for name, values in network.named_parameters():
        stored = values.detach().numpy()
        tensors[names.get_name(name, (".weight", ".bias"))] = np.ascontiguousarray(
            stored.T if ".c_" in name else stored
        )
    keys = {
        "block_count": 3,
        "feed_forward_length": 256,
        "attention.head_count_kv": 4,
        "attention.layer_norm_epsilon": 1e-5,
    }
    path = as_architecture(
        rewrite_gguf(converted(), source.with_name("llama.gguf"), tensors=tensors),
        source.with_name("m.gguf"),
        "gpt2",
        **keys,
    )
    return source, path


@pytest.mark.slow
def test_tensors_that_a_converter_transposes_are_compared_too(tmp_path, gpt2, ids_file):
    source, path = gpt2
    # This name for the same GELU has no native reference, so the layout must be learned.
    edit_json(source / "config.json", activation_function="gelu_fast")
    result = api.verify(path, source=source, prompts=ids_file)
    assert (result.verdict, result.metrics["file.tensors"]) == ("pass", len(read_gguf(path).tensors))
    damaged = rewrite_gguf(path, tmp_path / "m.gguf", tensors={"blk.0.ffn_up.weight": assigned(np.s_[:64], 0)})
    (found,) = api.verify(damaged, source=source, prompts=ids_file).findings
    assert (found.cause, found.detail.partition(":")[0]) == ("tensor_corrupt", "blk.0.ffn_up.weight")


def test_a_norms_one_added_twice_is_named(tmp_path, granite, ids_file):
    norms = {name: lambda gains: gains + 2 for name in read_gguf(granite[1]).tensors if name.endswith("norm.weight")}
    result = api.verify(
        rewrite_gguf(granite[1], tmp_path / "m.gguf", tensors=norms), source=granite[0], prompts=ids_file
    )
    assert [found.cause for found in result.findings] == ["norm_offset"]
