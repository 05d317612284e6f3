import json

import numpy as np
import pytest
import torch
from tokenizers import AddedToken, processors

from logitproof import api
from logitproof.errors import InputError
from logitproof.formats.gguf_reader import read_gguf
from logitproof.verify.file.tokenizer import comparison as tokenizer_leg
from tests.headlines import verdicts
from tests.tiny import (
    TEMPLATE,
    VARIANTS,
    assigned,
    change_tokenizer,
    edit_json,
    places,
    quantized,
    rewrite_gguf,
    warned,
    write_checkpoint,
)


def test_an_untouched_file_passes_and_the_engine_is_not_claimed(verify_changed):
    result = verify_changed()
    assert (result.verdict, verdicts(result)) == ("pass", "engine: not checked; file: pass")
    assert result.metrics["file.mean_kl"] == 0


@pytest.mark.parametrize("type_name", ["f32", "q8_0", "q4_0"])
@pytest.mark.parametrize(
    ("tensor", "change", "cause", "tap"),
    [
        ("blk.1.attn_k.weight", lambda rows: rows[::-1], "rope_pairing", "blk.1.k"),
        ("blk.1.ffn_up.weight", lambda rows: rows * 1.05, "tensor_scaled", "blk.1.up"),
        ("blk.1.ffn_down.weight", assigned(np.s_[5, 32:64], 0), "tensor_corrupt", "blk.1.ffn_out"),
        ("token_embd.weight", assigned(319, 0.25), "tensor_corrupt", "embed"),
        ("blk.0.attn_output.weight", np.transpose, "transposed", "blk.0.attn_out"),
        ("blk.1.ffn_norm.weight", lambda gains: gains + 1, "norm_offset", "blk.1.ffn_norm"),
        ("output_norm.weight", assigned(3, np.inf), "nonfinite", "final_norm"),
        ("output.weight", None, "output_head", "logits"),
    ],
)
def test_a_wrong_tensor_is_found_in_any_type(
    tmp_path, converted, verify_changed, type_name, tensor, change, cause, tap
):
    # Changed before it is rounded, as a faulty converter would.
    exact = read_gguf(converted()).tensors[tensor]
    values = change and change(exact.rows().reshape(exact.shape))
    result = verify_changed(tensors={tensor: values}, type_name=type_name)
    assert (result.verdict, places(result)) == ("fail", [("file", cause, tap)])


@pytest.mark.parametrize(("type_name", "steps"), [("f32", 2**-23), ("f16", 2**-9), ("bf16", 2**-6)])
def test_one_weight_a_few_steps_off_is_found_in_a_float_type(verify_changed, type_name, steps):
    def nudge(rows):
        rows[7, 7] *= 1 + steps
        return rows

    result = verify_changed(tensors={"blk.0.attn_v.weight": nudge}, type_name=type_name)
    assert places(result) == [("file", "tensor_corrupt", "blk.0.v")]


@pytest.mark.parametrize(
    ("keys", "cause", "tap"),
    [
        ({"llama.attention.layer_norm_rms_epsilon": 1e-6}, "norm_epsilon", "blk.0.attn_norm"),
        ({"llama.rope.freq_base": None}, "rope_base", "blk.0.q_rope"),
        ({"llama.rope.scaling.factor": 2.0}, "rope_scaling", "blk.0.q_rope"),
        ({"llama.attention.causal": False}, "causal_mask", "blk.0.scores"),
        ({"tokenizer.ggml.pre": "gpt-2"}, "pretokenizer", None),
        ({"tokenizer.ggml.pre": None}, "pretokenizer", None),
        ({"tokenizer.ggml.pre": "nonesuch"}, "pretokenizer", None),
        ({"tokenizer.ggml.model": "none"}, "vocabulary", None),
        ({"tokenizer.ggml.tokens": assigned(3, "[PAD3]")}, "vocabulary", None),
        ({"tokenizer.ggml.merges": lambda merges: merges[:-1]}, "vocabulary", None),
        ({"tokenizer.ggml.token_type": assigned(3, 1)}, "special_token", None),
        ({"tokenizer.ggml.add_bos_token": True}, "bos", None),
        ({"tokenizer.ggml.eos_token_id": 3}, "eos", None),
        ({"tokenizer.ggml.eot_token_id": 17}, "eos", None),
        ({"tokenizer.ggml.eom_token_id": 17}, "eos", None),
        (
            {"tokenizer.ggml.tokens": assigned(319, "Paris"), "tokenizer.ggml.token_type": assigned(319, 4)},
            "vocabulary",
            None,
        ),
        ({"tokenizer.chat_template": lambda text: text.replace("<|im_end|>\n", "<|im_end|>")}, "chat_template", None),
        ({"tokenizer.chat_template": "{% broken"}, "chat_template", None),
        ({"tokenizer.chat_template": None}, "chat_template", None),
    ],
)
def test_wrong_metadata_is_found(verify_changed, keys, cause, tap):
    result = verify_changed(keys)
    assert (result.verdict, places(result)) == ("fail", [("file", cause, tap)])


def test_harmless_differences_pass(verify_changed):
    keys = {
        "tokenizer.ggml.pre": "starcoder",
        "tokenizer.chat_template": lambda text: "{# tidied #}" + text,
        "tokenizer.ggml.add_bos_token": None,
        "llama.context_length": 48,
        "general.name": "renamed",
    }
    assert verify_changed(keys, {"blk.0.attn_v.bias": np.zeros(32)}).verdict == "pass"


def test_findings_come_in_the_order_of_computation_with_position_and_cost(verify_changed):
    result = verify_changed({"llama.rope.freq_base": 1e4}, {"blk.1.attn_v.weight": lambda rows: 2 * rows})
    assert [(found.cause, found.layer, found.position) for found in result.findings] == [
        ("rope_base", 0, 1),
        ("tensor_scaled", 1, None),
    ]
    assert result.metrics["file.mean_kl"] > 1e-3


@pytest.mark.parametrize(
    ("variant", "dropped", "place"),
    [
        ("biases", "blk.1.attn_q.bias", ("file", "tensor_missing", "blk.1.q")),
        ("llama3 rope", "rope_freqs.weight", ("file", "rope_scaling", "blk.0.q_rope")),
    ],
)
def test_a_dropped_tensor_is_found(tmp_path, verify_own, variant, dropped, place):
    source = write_checkpoint(tmp_path / "m", **VARIANTS[variant])
    assert verify_own(source).verdict == "pass"
    assert places(verify_own(source, tensors={dropped: None})) == [place]


def test_a_tied_source_allows_a_copy_of_the_embedding_as_head_and_nothing_else(tmp_path, verify_own):
    source = write_checkpoint(tmp_path / "m", tie_word_embeddings=True)
    verify_own(source)
    embedding = read_gguf(tmp_path / "own.gguf").tensors["token_embd.weight"].rows()
    assert verify_own(source, tensors={"output.weight": embedding}).verdict == "pass"
    assert places(verify_own(source, tensors={"output.weight": embedding[::-1]})) == [("file", "output_head", "logits")]


def test_a_source_that_adds_bos_needs_a_file_that_does(tmp_path, verify_own):
    adds_bos = processors.TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    source = change_tokenizer(write_checkpoint(tmp_path / "m"), post_processor=adds_bos)
    assert verify_own(source).verdict == "pass"
    for value in (False, None):
        assert places(verify_own(source, {"tokenizer.ggml.add_bos_token": value})) == [("file", "bos", None)]


def test_a_tokenizer_of_another_kind_is_compared_by_its_ids(tmp_path, converted, ids_file):
    source = write_checkpoint(tmp_path / "m")
    edit_json(source / "tokenizer.json", pre_tokenizer={"type": "Whitespace"})
    assert api.verify(converted(), source=source, engine="none", prompts=ids_file).verdict == "fail"


def test_a_template_that_differs_where_no_probe_reaches_is_listed(verify_changed):
    result = verify_changed({"tokenizer.chat_template": lambda text: "{% if house_style %}x{% endif %}" + text})
    assert result.verdict == "pass"
    assert any("chat_template beyond" in line for line in result.not_checked)


def test_without_llama_cpp_only_the_expected_pretokenizer_passes(verify_changed, monkeypatch):
    monkeypatch.setattr(tokenizer_leg, "llamacpp_installed", lambda: False)
    result = verify_changed()
    assert result.verdict == "pass"
    assert "pip install llama-cpp-python" in json.dumps(result.not_checked)
    assert verify_changed({"tokenizer.ggml.pre": "gpt-2"}).verdict == "inconclusive"


def test_rounding_that_only_an_importance_matrix_excuses_needs_one_declared(converted, verify_changed):
    coarse = {
        name: np.concatenate([tensor.rows()[:2].round(1), tensor.rows()[2:]])
        for name, tensor in read_gguf(converted()).tensors.items()
        if len(tensor.shape) == 2 and name.startswith("blk")
    }
    assert verify_changed({}, coarse, "q4_0").verdict == "inconclusive"
    assert verify_changed({"quantize.imatrix.entries_count": 14}, coarse, "q4_0").verdict == "pass"


def test_an_importance_matrix_excuses_some_rows_but_not_all(converted, verify_changed):
    exact = read_gguf(converted()).tensors["blk.0.ffn_up.weight"].rows()
    noisy = exact + np.random.default_rng(0).normal(0, 0.03, exact.shape)
    result = verify_changed({"quantize.imatrix.entries_count": 14}, {"blk.0.ffn_up.weight": noisy}, "q4_0")
    assert places(result) == [("file", "unknown", "blk.0.up")]


@pytest.mark.parametrize(("text", "verdict"), [("<think>", "fail"), ("<|tool|>", "pass")])
def test_only_a_token_that_looks_special_may_be_made_a_control_token(tmp_path, verify_own, text, verdict):
    source = change_tokenizer(write_checkpoint(tmp_path / "m"), AddedToken(text))
    assert verify_own(source, {"tokenizer.ggml.token_type": assigned(300, 3)}).verdict == verdict


def test_a_token_without_an_embedding_is_no_obstacle(tmp_path, verify_own):
    source = change_tokenizer(write_checkpoint(tmp_path / "m", vocab_size=300), AddedToken("<pad>", special=True))
    assert verify_own(source).verdict == "pass"


def test_a_token_that_only_the_tokenizers_config_adds_must_be_in_the_file(tmp_path, converted, ids_file, verify_own):
    source = write_checkpoint(tmp_path / "m")
    edit_json(source / "tokenizer_config.json", added_tokens_decoder={"300": {"content": "<x>", "special": True}})
    assert verify_own(source).verdict == "pass"
    assert places(api.verify(converted(), source=source, prompts=ids_file)) == [("file", "vocabulary", None)]


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        ({"chat_template": "{{ raise_exception('never') }}"}, {"tokenizer.chat_template": TEMPLATE}),
        ({}, {"llama.context_length": 1}),
    ],
)
def test_what_cannot_be_settled_is_inconclusive(tmp_path, config, keys):
    source = write_checkpoint(tmp_path / "m")
    edit_json(source / "tokenizer_config.json", **config)
    api.convert(source, tmp_path / "own.gguf")
    path = rewrite_gguf(tmp_path / "own.gguf", tmp_path / "changed.gguf", keys)
    assert api.verify(path, source=source, engine="none").verdict == "inconclusive"


def test_a_source_without_tokenizer_json_still_has_its_weights_compared(tmp_path, converted):
    source = write_checkpoint(tmp_path / "m")
    (source / "tokenizer.json").rename(source / "vocab.json")
    result = api.verify(converted(), source=source)
    assert (verdicts(result), result.metrics["file.tensors"]) == ("engine: pass; file: inconclusive", 21)


def test_a_detour_through_16_bits_is_a_finding_and_not_another_model(tmp_path, converted, ids_file):
    source = write_checkpoint(tmp_path / "m", dtype=torch.float32)
    (found,) = api.verify(converted(), source=source, prompts=ids_file).findings
    assert "Rounding to 16 bits" in found.detail


def test_an_engine_is_not_blamed_for_refusing_a_wrong_file(tmp_path, checkpoint, converted, ids_file):
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", {"tokenizer.ggml.pre": "nonesuch"})
    assert verdicts(api.verify(path, source=checkpoint, prompts=ids_file)) == "engine: inconclusive; file: fail"


def test_another_model_is_refused(tmp_path, converted, ids_file):
    def fine_tune(weights):
        random = np.random.default_rng(1)
        for values in weights.values():
            values.numpy()[...] *= random.normal(1, 0.01, values.shape)

    for name, options, message in (
        ("deeper", {"num_hidden_layers": 3}, "layers 3 against 2"),
        ("unrelated", {"seed": 1}, "21 of 21 tensors differ"),
        ("tuned", {"change": fine_tune}, "5 of 5 unquantized tensors differ"),
    ):
        source = write_checkpoint(tmp_path / name, **options)
        with pytest.raises(InputError, match=f"is another model than .*{message}"):
            api.verify(converted("q4_0"), source=source, prompts=ids_file)


@pytest.mark.parametrize("type_name", ["q4_0", "q8_0", "q4_k_m"])
def test_blocks_packed_in_another_order_are_named_with_their_type(tmp_path, ids_file, type_name):
    source = write_checkpoint(tmp_path / "m", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    api.convert(source, exact := tmp_path / "exact.gguf")
    matrices = [name for name, each in read_gguf(exact).tensors.items() if len(each.shape) == 2]
    repacked = dict.fromkeys(matrices, lambda rows: rows.reshape(-1, 16, 2).swapaxes(1, 2).reshape(rows.shape))
    path = quantized(rewrite_gguf(exact, tmp_path / "repacked.gguf", tensors=repacked), tmp_path / "q.gguf", type_name)
    for original in (source, exact):
        (found,) = api.verify(path, source=original, engine="none", prompts=ids_file).findings
        assert (found.cause, found.tap) == ("block_layout", "embed")
        assert read_gguf(path).tensors["token_embd.weight"].type in found.detail


def test_fused_q_k_and_v_are_the_same_model(tmp_path, checkpoint, converted, ids_file):
    stored = read_gguf(converted()).tensors
    parts = [[f"blk.{layer}.attn_{role}.weight" for role in "qkv"] for layer in range(2)]
    fused = {
        f"blk.{layer}.attn_qkv.weight": np.vstack([stored[each].rows() for each in parts[layer]]) for layer in range(2)
    }
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", tensors=dict.fromkeys(parts[0] + parts[1]) | fused)
    for source in (checkpoint, converted()):
        assert verdicts(api.verify(path, source=source, prompts=ids_file)) == "engine: pass; file: pass"


def test_fused_gate_and_up_experts_are_the_same_model(tmp_path, family_checkpoint, ids_file):
    api.convert(source := family_checkpoint("qwen3_5_moe_text"), tmp_path / "apart.gguf")
    stored, changes = read_gguf(tmp_path / "apart.gguf").tensors, {}
    for gate in (name for name in stored if "ffn_gate_exps" in name):
        pair = [gate, gate.replace("gate", "up")]
        both = np.concatenate([stored[each].rows().reshape(stored[each].shape) for each in pair], axis=1)
        changes |= dict.fromkeys(pair) | {gate.replace("gate", "gate_up"): both}
    path = rewrite_gguf(tmp_path / "apart.gguf", tmp_path / "m.gguf", tensors=changes)
    assert api.verify(path, source=source, engine="numpy", prompts=ids_file).verdict == "pass"


def test_neutral_keys_and_arrays_of_one_value_pass_in_silence(tmp_path, checkpoint, converted, ids_file):
    keys = {
        **{"llama.expert_count": 0, "llama.expert_used_count": 0, "llama.attention.sliding_window": 0},
        **{"llama.attention.clamp_kqv": 0.0, "llama.use_parallel_residual": False, "llama.pooling_type": 0},
        **{"llama.attention.head_count_kv": [2, 2], "llama.feed_forward_length": [96, 96]},
    }
    result = api.verify(rewrite_gguf(converted(), tmp_path / "m.gguf", keys), source=checkpoint, prompts=ids_file)
    assert (verdicts(result), result.warnings) == ("engine: pass; file: pass", [])


def test_a_key_that_nothing_reads_is_a_warning_and_changes_no_logit(tmp_path, ids_file):
    source = write_checkpoint(tmp_path / "m", sliding_window=4, rope_interleaved=True)
    api.convert(source, tmp_path / "own.gguf")
    path = rewrite_gguf(tmp_path / "own.gguf", tmp_path / "m.gguf", {"llama.attention.clamp_kqv": 0.01})
    result = api.verify(path, source=source, prompts=ids_file)
    assert (verdicts(result), warned(result)) == ("engine: pass; file: pass", [("file", "metadata")] * 2)
    assert api.verify(source, engine="transformers", prompts=ids_file).verdict == "pass"
