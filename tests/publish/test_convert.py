import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from tokenizers import Regex, Tokenizer, pre_tokenizers

from logitproof import api
from logitproof.errors import EngineError, InputError
from logitproof.formats.files import sha256_file
from logitproof.formats.gguf_reader import read_gguf
from logitproof.model.model import open_model
from logitproof.publish.convert import write_exact
from tests.headlines import verdicts
from tests.tiny import SOUND_PAIRS, edit_json, write_checkpoint


def values_of(tensor):
    return tensor.data if tensor.tensor_type.name == "I32" else gguf.dequantize(tensor.data, tensor.tensor_type)


def tensors_of(path):
    return {each.name: each for each in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("name", [*SOUND_PAIRS, "phi3-window", "gpt-oss-yarn"])
def test_equals_llama_cpps_own_conversion(tmp_path, pairs, name):
    api.convert(pairs / name, tmp_path / "ours.gguf")
    ours, theirs = tensors_of(tmp_path / "ours.gguf"), tensors_of(pairs / f"{name}.gguf")
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        # The converter writes DeepSeek-V4's matrices as bfloat16, whichever type it is asked for.
        assert ours[key].tensor_type == tensor.tensor_type or (name, tensor.tensor_type.name) == ("deepseek4", "BF16")
        np.testing.assert_array_equal(values_of(ours[key]), values_of(tensor), err_msg=key, strict=True)
    # For a model without RoPE, it makes up a context length.
    extents = (open_model(path).extent for path in (tmp_path / "ours.gguf", pairs / f"{name}.gguf"))
    assert len({(each.vocab_size, each.width, each.layers) for each in extents}) == 1
    assert open_model(tmp_path / "ours.gguf").extent.context_length == open_model(pairs / name).extent.context_length
    their_keys = {item for item in read_gguf(pairs / f"{name}.gguf").fields if item.startswith("tokenizer.")}
    # The converter was told `smollm` for all. Granite's `refact` splits alike, and WordPiece does not read the name.
    their_keys -= {"tokenizer.ggml.pre"} if name.startswith("granite") or name.endswith("bert") else set()
    ours, theirs = (read_gguf(path).fields for path in (tmp_path / "ours.gguf", pairs / f"{name}.gguf"))
    assert {key: ours[key] for key in their_keys} == {key: theirs[key] for key in their_keys}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """K-quants need rows that are a multiple of 256."""
    folder = tmp_path_factory.mktemp("wide") / "source"
    return write_checkpoint(folder, dtype=torch.float32, hidden_size=256, intermediate_size=512, num_hidden_layers=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("type_name", "stored"),
    [
        *((name, name.upper()) for name in ("f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "q5_0", "q5_1")),
        *(("q2_k", "Q2_K"), ("q3_k_m", "Q3_K"), ("Q4_K_M", "Q4_K"), ("q5_k_s", "Q5_K"), ("q6_k", "Q6_K")),
        *(("iq4_nl", "IQ4_NL"), ("iq4_xs", "IQ4_XS"), ("iq3_s", "IQ3_S")),
    ],
)
def test_every_type_verifies(tmp_path, wide, ids_file, type_name, stored):
    out = tmp_path / "m.gguf"
    assert api.convert(wide, out, type=type_name).details["sha256"] == sha256_file(out)
    assert list(tmp_path.iterdir()) == [out]
    types = {name: tensor.tensor_type.name for name, tensor in tensors_of(out).items()}
    assert (types["blk.0.ffn_up.weight"], types["blk.0.ffn_norm.weight"]) == (stored, "F32")
    assert verdicts(api.verify(out, source=wide, prompts=ids_file)) == "engine: pass; file: pass"


def test_a_type_too_coarse_to_judge_is_inconclusive(tmp_path, wide, ids_file):
    api.convert(wide, tmp_path / "m.gguf", type="tq2_0")
    result = api.verify(tmp_path / "m.gguf", source=wide, prompts=ids_file)
    assert verdicts(result) == "engine: pass; file: inconclusive"


def test_the_bytes_depend_on_neither_folder_nor_sharding(tmp_path, converted):
    result = api.convert(write_checkpoint(tmp_path / "elsewhere", shards=3), tmp_path / "m.gguf", type="q8_0")
    assert result.details["sha256"] == sha256_file(converted("q8_0"))


def test_only_the_float32_tensors_of_a_16_bit_source_reach_the_quantizer_as_float32(tmp_path):
    source = write_checkpoint(tmp_path / "m")
    weights = safetensors.torch.load_file(source / "model.safetensors")
    for name in ("model.norm.weight", "model.layers.1.mlp.up_proj.weight"):
        weights[name] = weights[name].float() * 1.0001
    safetensors.torch.save_file(weights, source / "mixed", {"format": "pt"})
    (source / "mixed").replace(source / "model.safetensors")
    write_exact(open_model(source), tmp_path / "exact.gguf")
    api.convert(source, tmp_path / "f32.gguf")
    exact, wide = read_gguf(tmp_path / "exact.gguf"), read_gguf(tmp_path / "f32.gguf")
    wide_matrices = [name for name, each in exact.tensors.items() if len(each.shape) > 1 and each.type != "BF16"]
    assert (exact.file_type, wide_matrices) == ("BF16", ["blk.1.ffn_up.weight"])
    assert all((exact.tensors[name].rows() == each.rows()).all() for name, each in wide.tensors.items())


def test_rows_that_are_not_whole_blocks_stay_float16(tmp_path):
    api.convert(write_checkpoint(tmp_path / "m", intermediate_size=80), tmp_path / "m.gguf", type="q8_0")
    tensors = read_gguf(tmp_path / "m.gguf").tensors
    assert (tensors["blk.0.ffn_down.weight"].type, tensors["blk.0.ffn_up.weight"].type) == ("F16", "Q8_0")


def test_a_model_without_a_tokenizer_runs_on_token_ids(tmp_path, ids_file):
    source = write_checkpoint(tmp_path / "m", tokenizer=False)
    api.convert(source, tmp_path / "m.gguf")
    assert api.verify(tmp_path / "m.gguf", source=source, prompts=ids_file).verdict == "pass"
    lone = api.verify(tmp_path / "m.gguf")
    assert (lone.verdict, lone.metrics["tokens"]) == ("pass", 64)
    (tmp_path / "p.txt").write_text("words")
    with pytest.raises(InputError, match="has no tokenizer"):
        api.verify(tmp_path / "m.gguf", prompts=tmp_path / "p.txt")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("digits", "whole_words", "name"),
    [(None, False, "gpt-2"), ("{1,3}", True, "llama-bpe"), ("{1,3}", False, "smaug-bpe"), ("", False, "qwen2")],
)
def test_each_pretokenizer_gets_a_name_under_which_llama_cpp_agrees(tmp_path, ids_file, digits, whole_words, name):
    source = write_checkpoint(tmp_path / "m")
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=digits is None)]
    if digits is not None:
        words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
        rest = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        steps.insert(0, pre_tokenizers.Split(Regex(words + digits + rest), "isolated"))
    tokenizer.pre_tokenizer, tokenizer.model.ignore_merges = pre_tokenizers.Sequence(steps), whole_words
    tokenizer.save(str(source / "tokenizer.json"))
    api.convert(source, tmp_path / "m.gguf")
    assert read_gguf(tmp_path / "m.gguf").metadata["tokenizer.ggml.pre"] == name
    assert api.verify(tmp_path / "m.gguf", source=source, engine="none", prompts=ids_file).verdict == "pass"


def test_refusals_leave_no_file(tmp_path, wide):
    def enlarge(weights):
        weights["lm_head.weight"][0, 0] = 1e5

    large, odd = write_checkpoint(tmp_path / "large", change=enlarge), write_checkpoint(tmp_path / "odd")
    digits_in_runs = {"type": "Digits", "individual_digits": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    edit_json(odd / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": [digits_in_runs, byte_level]})
    for source, type_name, error, message in (
        (large, "f16", InputError, "'lm_head.weight' holds"),
        (large, "q9", InputError, "unknown type 'q9'"),
        (odd, "f32", InputError, "pre-tokenizer"),
        (wide, "iq2_xxs", EngineError, "imatrix|importance"),
    ):
        with pytest.raises(error, match=message):
            api.convert(source, tmp_path / "out" / "m.gguf", type=type_name)
        assert list((tmp_path / "out").iterdir()) == []
    with pytest.raises(InputError, match="will not be overwritten"):
        api.convert(large, large / "model.safetensors")
