"""A GGUF as the source, for a native family, for one that only llama.cpp knows, and for one that nothing knows."""

import gguf
import numpy as np
import pytest
from gguf import GGUFValue, GGUFValueType

from logitproof import api
from logitproof.errors import InputError
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.gguf_writer import PendingTensor, typed, write_gguf
from logitproof.model.model import open_model
from logitproof.verify.file import parent_keys
from logitproof.verify.file.weights.pairing import compare_weights
from tests.headlines import verdicts
from tests.tiny import as_architecture, assigned, quantized, rewrite_gguf, warned, write_checkpoint


@pytest.fixture(scope="module", params=["llama", "minicpm", "unheard-of"])
def pair(request, tmp_path_factory, converted):
    folder, scales = tmp_path_factory.mktemp("pair"), {"logit_scale": 1.0} if request.param == "minicpm" else {}
    return [
        as_architecture(converted(kind), folder / f"{kind}.gguf", request.param, **scales) for kind in ("bf16", "q4_0")
    ]


@pytest.fixture
def verify_child(tmp_path, pair, ids_file):
    def verify(keys=None, tensors=None, engine="none"):
        architecture = read_gguf(pair[0]).metadata["general.architecture"]
        keys = {key.format(architecture): value for key, value in (keys or {}).items()}
        path = rewrite_gguf(pair[1], tmp_path / "changed.gguf", keys, tensors)
        return api.verify(path, source=pair[0], engine=engine, prompts=ids_file)

    return verify


def causes(result):
    return [(found.blame, found.cause, found.layer) for found in result.findings]


def test_a_quantized_file_earns_a_pass_against_its_parent(pair, verify_child):
    result = verify_child({"general.name": "Renamed", "quantize.by": "us"}, engine="llamacpp")
    architecture = read_gguf(pair[0]).metadata["general.architecture"]
    assert verdicts(result) == f"engine: {'pass' if architecture == 'llama' else 'not checked'}; file: pass"
    assert (result.verdict, result.warnings, result.metrics["file.tensors"]) == ("pass", [], 21)
    assert (result.metrics.get("file.mean_kl", 0) > 0) == (architecture != "unheard-of")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tensors", "cause", "layer"),
    [
        ({"blk.1.ffn_up.weight": assigned(np.s_[:24], 0)}, "tensor_corrupt", 1),
        ({"blk.1.attn_k.weight": np.flipud}, "rope_pairing", 1),
        ({"blk.1.attn_norm.weight": lambda gains: gains + 1}, "norm_offset", 1),
        ({"blk.1.attn_v.weight": None}, "tensor_missing", 1),
        ({"blk.0.attn_v.bias": np.ones(32)}, "unknown", 0),
        ({"output.weight": None}, "output_head", None),
    ],
)
def test_a_wrong_tensor_is_found_by_its_name(verify_child, tensors, cause, layer):
    result = verify_child(tensors=tensors)
    assert causes(result) == [("file", cause, layer)]
    assert next(iter(tensors)) in result.findings[0].detail


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"{}.rope.freq_base": None}, "rope_base"),
        ({"{}.attention.causal": False}, "causal_mask"),
        ({"{}.pooling_type": 1}, "pooling"),
        ({"tokenizer.ggml.pre": "gpt-2"}, "pretokenizer"),
        ({"tokenizer.ggml.add_bos_token": True}, "bos"),
        ({"tokenizer.ggml.eot_token_id": 3}, "eos"),
    ],
)
def test_a_wrong_key_is_found_and_mended(pair, verify_child, mended, keys, cause):
    result = verify_child(keys)
    assert ([each.cause for each in result.findings], mended(result, pair[0]).verdict) == ([cause], "pass")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"tokenizer.ggml.tokens": assigned(310, "x")}, "vocabulary"),
        ({"tokenizer.ggml.token_type": assigned(3, 1)}, "special_token"),
        ({"tokenizer.chat_template": lambda text: "{% if tools %}x{% endif %}" + text}, "chat_template"),
    ],
)
def test_a_wrong_token_or_template_is_found(verify_child, keys, cause):
    assert causes(verify_child(keys)) == [("file", cause, None)]


@pytest.mark.slow
def test_keys_that_differ_to_no_effect_fail_nothing(verify_child):
    keys = {"{}.expert_count": 0, "{}.attention.head_count_kv": [2, 2], "{}.context_length": 32}
    keys |= {"{}.attention.causal": True, "{}.rope.scaling.type": "none", "{}.vocab_size": None}
    result = verify_child(keys | {"tokenizer.ggml.pre": "starcoder", "tokenizer.ggml.add_bos_token": None})
    assert (result.verdict, set(warned(result))) == ("pass", {("file", "metadata"), ("file", "context_length")})


@pytest.mark.slow
def test_a_source_that_differs_only_in_its_quantized_tensors_is_no_other_model(tmp_path, converted, ids_file):
    def verify(path, source):
        return api.verify(path, source=source, engine="none", prompts=ids_file)

    assert verify(converted("q4_0"), converted("q8_0")).verdict == "pass"
    coarser = verify(converted("q8_0"), converted("q4_0"))
    assert coarser.verdict == "inconclusive"
    assert any("source's own quantization" in line for line in coarser.not_checked)
    matrices = [name for name, each in read_gguf(converted()).tensors.items() if len(each.shape) == 2]
    broken = rewrite_gguf(converted(), tmp_path / "broken.gguf", tensors=dict.fromkeys(matrices, np.square))
    assert verify(quantized(broken, tmp_path / "q.gguf", "q8_0"), converted("q4_0")).verdict == "fail"


def test_another_model_is_refused(tmp_path, granite, converted, ids_file):
    api.convert(write_checkpoint(tmp_path / "m", seed=1), tmp_path / "other.gguf")
    for source in (tmp_path / "other.gguf", granite[1]):
        with pytest.raises(InputError, match="is another model"):
            api.verify(converted("q4_0"), source=source, prompts=ids_file)


def test_an_image_encoder_beside_the_text_model_is_compared_too(tmp_path, converted, ids_file):
    encoder = {f"v.blk.{n}.attn_q.weight": np.random.default_rng(n).normal(size=(8, 8)) for n in range(3)}
    parent = rewrite_gguf(converted(), tmp_path / "parent.gguf", tensors=encoder)
    damaged = rewrite_gguf(parent, tmp_path / "m.gguf", tensors={"v.blk.1.attn_q.weight": assigned(0, 0)})
    assert causes(api.verify(damaged, source=parent, engine="none", prompts=ids_file)) == [
        ("file", "tensor_corrupt", None)
    ]
    assert warned(api.verify(converted(), source=parent, engine="none", prompts=ids_file)) == [
        ("file", "tensor_missing")
    ]


def test_false_is_not_the_same_as_no_key_where_llama_cpp_assumes_true(tmp_path, granite, ids_file):
    path = rewrite_gguf(granite[1], tmp_path / "m.gguf", {"granite.rope.scaling.finetuned": False})
    result = api.verify(path, source=granite[1], prompts=ids_file)
    assert (causes(result), result.metrics["file.mean_kl"] > 1e-3) == ([("file", "rope_scaling", None)], True)


def test_other_logits_from_the_same_tensors_are_never_a_pass(tmp_path, granite, ids_file, monkeypatch):
    monkeypatch.setattr(parent_keys, "_is_default", lambda *_: True)
    path = rewrite_gguf(granite[1], tmp_path / "m.gguf", {"granite.rope.scaling.finetuned": False})
    assert api.verify(path, source=granite[1], prompts=ids_file).verdict == "inconclusive"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "fused", "parts"), [("qwen2", "attn_qkv", "q k v"), ("qwen3_moe", "ffn_gate_up_exps", "gate up")]
)
def test_a_fused_tensor_is_compared_with_its_parts(tmp_path, family_checkpoint, model_type, fused, parts):
    api.convert(family_checkpoint(model_type), tmp_path / "own.gguf")
    apart = rewrite_gguf(tmp_path / "own.gguf", tmp_path / "apart.gguf", {"general.architecture": "unheard-of"})
    stored = {name: each.rows().reshape(each.shape) for name, each in read_gguf(apart).tensors.items()}
    names = [f"blk.0.{fused.replace('qkv', part).replace('gate_up', part)}.weight" for part in parts.split()]
    for order, verdict in ((names, "pass"), (names[::-1], "fail")):
        tensors = dict.fromkeys(names) | {f"blk.0.{fused}.weight": np.concatenate([stored[each] for each in order], -2)}
        path = rewrite_gguf(apart, tmp_path / "fused.gguf", tensors=tensors)
        assert api.verify(path, source=apart).verdict == api.verify(apart, source=path).verdict == verdict


def test_a_refusal_that_the_parent_shares_blames_nobody_and_is_no_pass(tmp_path, granite, ids_file):
    parent = rewrite_gguf(granite[1], tmp_path / "parent.gguf", tensors={"blk.0.new_kind.weight": np.ones(4)})
    result = api.verify(rewrite_gguf(parent, tmp_path / "m.gguf"), source=parent, prompts=ids_file)
    assert (result.verdict, warned(result)) == ("inconclusive", [("file", "metadata")])
    assert api.verify(tmp_path / "m.gguf", source=parent, engine="none", prompts=ids_file).verdict == "inconclusive"


def test_a_projector_can_be_verified_against_its_parent(tmp_path):
    rows = np.random.default_rng(0).normal(size=(8, 32)).astype(np.float32)
    for name, size in (("parent", 14), ("same", 14), ("other", 16)):
        keys = {"general.architecture": typed("clip"), "clip.vision.patch_size": typed(size)}
        write_gguf(tmp_path / name, keys, [PendingTensor("v.blk.0.attn_q.weight", "F32", rows.shape, rows.copy)])
    assert [api.verify(tmp_path / name, source=tmp_path / "parent").verdict for name in ("same", "other")] == [
        "pass",
        "fail",
    ]


@pytest.mark.parametrize(("wanted", "differs"), [(typed(512), True), (None, False)])
def test_an_empty_list_is_the_same_only_as_no_key(converted, wanted, differs):
    file, key = read_gguf(converted("bf16")), "llama.attention.sliding_window"
    emptied = file.edited({key: GGUFValue([], GGUFValueType.ARRAY, GGUFValueType.UINT32)})
    assert parent_keys.compare_keys(file.edited({key: wanted}), emptied).failed() == differs


@pytest.mark.parametrize(
    ("factor", "causes", "is_complete"), [(1, [], True), (0.99, [], False), (1.3, ["tensor_scaled"], True)]
)
def test_the_bias_of_rounding_few_levels_is_no_scale(tmp_path, converted, factor, causes, is_complete):
    name, exact = "blk.0.ffn_up.weight", read_gguf(converted())
    levels = gguf.quantize(exact.tensors[name].rows(), gguf.GGMLQuantizationType.MXFP4)
    tensors = {key: PendingTensor.copy_of(key, each) for key, each in exact.tensors.items()}
    tensors[name] = PendingTensor(name, "MXFP4", exact.tensors[name].shape, levels.copy)
    write_gguf(parent := tmp_path / "parent.gguf", exact.fields, list(tensors.values()))
    values = factor * read_gguf(parent).tensors[name].rows()
    child = rewrite_gguf(converted("q4_0"), tmp_path / "child.gguf", tensors={name: values})
    report = compare_weights(open_model(parent), open_model(child))
    assert ([each.finding.cause for each in report.faults], report.complete) == (causes, is_complete)
