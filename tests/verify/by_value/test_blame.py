import shutil

import numpy as np
import pytest

from logitproof import api
from logitproof.formats.gguf_reader import read_gguf
from tests.tiny import CONFIG, edit_json, keys_of, places, rewrite_gguf, warned


@pytest.fixture
def forced(checkpoint, ids_file):
    return lambda path, source=checkpoint: api.verify(path, source=source, prompts=ids_file, reference="transformers")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("rope.freq_base", None, "rope_base"),
        ("rope.scaling.attn_factor", 1.05, "rope_scaling"),
        ("rope.scaling.factor", 3.0, "rope_scaling"),
        ("attention.layer_norm_rms_epsilon", 1e-3, "norm_epsilon"),
        ("attention.causal", False, "causal_mask"),
    ],
)
def test_the_file_is_blamed_for_a_key_that_mends_it(tmp_path, converted, forced, key, value, cause):
    path = rewrite_gguf(converted("q8_0"), tmp_path / "m.gguf", {f"llama.{key}": value})
    (found,) = forced(path).findings
    assert (found.blame, found.cause, found.layer) == ("file", cause, 0)
    assert forced(rewrite_gguf(path, tmp_path / "mended.gguf", keys_of(found.remedy))).verdict == "pass"


def test_the_engine_is_blamed_where_no_key_mends_it(tmp_path, checkpoint, converted, forced):
    edit_json((source := shutil.copytree(checkpoint, tmp_path / "m")) / "config.json", hidden_act="relu")
    (found,) = forced(converted(), source).findings
    assert (found.blame, found.cause, found.tap) == ("engine", "activation", "blk.0.mlp")
    assert "the output of model.layers.0.mlp.up_proj (llamacpp: 'ffn_up-0 (MUL_MAT)')" in found.detail
    assert "the input of model.layers.0.mlp.down_proj (llamacpp: 'ffn_swiglu-0 (SWIGLU)') differs" in found.detail


@pytest.mark.slow
def test_an_order_that_the_map_absorbed_shows_in_the_values(tmp_path, converted, forced):
    def unpermuted(rows):
        pairs = rows.reshape(-1, CONFIG["hidden_size"] // CONFIG["num_attention_heads"] // 2, 2, rows.shape[1])
        return np.ascontiguousarray(pairs.swapaxes(1, 2).reshape(rows.shape))

    names = [name for name in read_gguf(converted()).tensors if name.split(".")[-2] in ("attn_q", "attn_k")]
    result = forced(rewrite_gguf(converted(), tmp_path / "m.gguf", tensors=dict.fromkeys(names, unpermuted)))
    assert (result.metrics["file.tensors_differing"], warned(result)) == (0, [])
    assert places(result) == [("file", "rope_pairing", "blk.0.self_attn")]


@pytest.mark.slow
def test_rows_that_llama_cpp_drops_wrongly_are_found(converted, forced, intercept):
    def keep_the_earlier_rows(worker, name, numbers, entries):
        if name == "decode":
            worker.outputs, entries[:, 3] = np.flatnonzero(entries[:, 3]).tolist(), np.sort(entries[:, 3])[::-1]
        return ([worker.outputs.index(row) for row in numbers], entries) if name == "logits" else None

    intercept(keep_the_earlier_rows)
    (found,) = forced(converted("q4_0")).findings
    assert (found.blame, found.layer, "only a few tokens" in found.detail) == ("engine", 1, True)


@pytest.mark.slow
def test_a_fault_that_shows_only_when_no_value_is_read_is_found(converted, forced, intercept):
    def reverse(worker, name, numbers, entries):
        if name == "decode" and not numbers[0]:
            entries[:, 0] = entries[::-1, 0].copy()

    intercept(reverse)
    result = forced(converted())
    assert (result.verdict, "without taps" in result.findings[0].detail) == ("fail", True)
