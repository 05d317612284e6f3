"""A family that no program knows, whose converter does all that llama.cpp's converters do."""

import json

import gguf
import numpy as np
import pytest
import safetensors.numpy

from logitproof.engines.llamacpp.quantizer import Quantizer
from logitproof.errors import InputError
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.gguf_writer import PendingTensor, typed, write_gguf
from logitproof.graph.graph import Extent
from logitproof.model.model import ModelFiles
from logitproof.model.opening import open_subject
from logitproof.verify.file.weights.learned import learn_map
from logitproof.verify.file.weights.learned.judging import compare_learned_weights
from tests.tiny import assigned, quantized, quick_only

BLOCKS, VOCABULARY, EXPERTS = 3, 90, 3
CONFIG = {"part_multipliers": [0.35, 1.0, 0.9], "outer_multiplier": 0.7}


def for_rope(rows, heads=2):
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def in_turns(rows):
    return rows.reshape(2, 2, -1, *rows.shape[1:]).swapaxes(0, 1).reshape(rows.shape)


def source_tensors(width, seed=0):
    random = np.random.default_rng(seed)
    shapes = {"gain": (width,), "rate": (8,), "kernel": (32, 1, 4), "square": (width, width), "out": (32, width)}
    shapes |= {"first.weight": (32, width), "first.bias": (32,), "second.weight": (16, width), "second.bias": (16,)}
    shapes |= {"latent": (2 * (width + 16), 32), "fused": (EXPERTS, width, 48), "parts": (48, width)}
    shapes |= {f"experts.{number}.down": (24, width) for number in range(EXPERTS)}
    shapes |= {"halved": (20, width), "also_halved": (28, width)}
    tensors = {f"net.{block}.{name}": random.normal(size=x) for block in range(BLOCKS) for name, x in shapes.items()}
    outside = {"words": (VOCABULARY, width), "lm_head.weight": (VOCABULARY, width), "places": (34, width)}
    tensors |= {name: random.normal(size=shape) for name, shape in (outside | {"eye.0.lens": (8, 8)}).items()}
    for block in range(BLOCKS):
        # Published tensors have rows that are alike or dead, and values that repeat.
        rows = tensors[f"net.{block}.first.weight"]
        rows[3 + block], rows[20 - block] = rows[9], 0
        tensors[f"net.{block}.first.bias"] = tensors[f"net.{block}.first.bias"].round()
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def file_tensors(source):
    width = source["words"].shape[1]
    tensors = {
        "token_embd.weight": source["words"][:-2],
        "output.weight": np.pad(source["lm_head.weight"], ((0, 6), (0, 0))),
        "position_embd.weight": source["places"][2:],
        "cls.output.weight": source["lm_head.weight"][[41, 7]],
    }
    for block in range(BLOCKS):
        own = {name.split(".", 2)[2]: x for name, x in source.items() if name.startswith(f"net.{block}.")}
        latent, factors = own["latent"].reshape(2, -1, 32), np.repeat(np.float32(CONFIG["part_multipliers"]), 16)
        made = {
            "attn_norm.weight": own["gain"] + 1,
            "ssm_a": -np.exp(own["rate"])[:, None],
            "ssm_conv1d.weight": own["kernel"][:, 0],
            "attn_output.weight": own["square"],
            "ssm_out.weight": in_turns(own["out"].T).T,
            "attn_k_b.weight": latent[:, :width].swapaxes(1, 2),
            "attn_v_b.weight": latent[:, width:],
            "ffn_gate_exps.weight": own["fused"][..., ::2].swapaxes(1, 2),
            "ffn_up_exps.weight": own["fused"][..., 1::2].swapaxes(1, 2),
            "ffn_down_exps.weight": np.stack([own[f"experts.{number}.down"] for number in range(EXPERTS)]),
            "ssm_in.weight": own["parts"] * np.float32(0.7) * factors[:, None],
            "time_mix_output.weight": own["halved"] / 2 ** (block // 2),
            "channel_mix_value.weight": own["also_halved"] / 2 ** (block // 2),
        }
        for part in ("weight", "bias"):
            made[f"attn_qkv.{part}"] = np.concatenate([for_rope(own[f"first.{part}"]), own[f"second.{part}"]])
        tensors |= {f"blk.{block}.{name}": values for name, values in made.items()}
    return tensors


def opened(folder, source, tensors, type_name="F32", pack=None):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    safetensors.numpy.save_file(source, folder / "model.safetensors")
    pending = []
    for name, values in tensors.items():
        values = np.ascontiguousarray(values, np.float32)
        kind = gguf.GGMLQuantizationType[type_name]
        kind = kind if values.ndim > 1 and values.shape[-1] % max(32, gguf.GGML_QUANT_SIZES[kind][0]) == 0 else kind.F32
        packed = pack(values) if pack and kind != kind.F32 else gguf.quantize(values, kind)
        pending.append(PendingTensor(name, kind.name, values.shape, packed.copy))
    write_gguf(path := folder / "m.gguf", {"general.architecture": typed("unheard-of")}, pending)
    extent = Extent(vocab_size=VOCABULARY, width=source["words"].shape[1], layers=BLOCKS, context_length=32)
    file = ModelFiles(path=path, extent=extent, files=(path,), gguf=read_gguf(path))
    return ModelFiles(path=folder, extent=extent, files=()), file


def judged(folder, changes, type_name="Q8_0"):
    source = source_tensors(64)
    tensors = file_tensors(source)
    for pattern, change in changes.items():
        for name in {pattern.replace("*", str(block)) for block in range(BLOCKS)}:
            tensors[name] = change(tensors[name].copy()) if callable(change) else change
    return compare_learned_weights(
        *opened(folder, source, {k: x for k, x in tensors.items() if x is not None}, type_name)
    )


@pytest.mark.parametrize(
    ("type_name", "most_error"),
    quick_only(
        [("F32", 1e-6), ("F16", 1e-3), ("Q8_0", 0.01), ("Q4_0", 0.11), ("Q4_K", 0.1), ("Q2_K", 0.35)],
        ("F32", 1e-6),
        ("Q4_0", 0.11),
    ),
)
def test_every_change_is_learned_and_undone(tmp_path, type_name, most_error):
    def pack(values):
        with Quantizer() as quantizer:
            return quantizer.packed(values.reshape(-1, values.shape[-1]), [type_name], None)[0]

    source = source_tensors(256 if "K" in type_name else 64)
    models = opened(tmp_path, source, file_tensors(source), type_name, pack if "K" in type_name else None)
    report, learned = compare_learned_weights(*models), learn_map(*models)
    assert (report.faults, report.needed, learned.only_in_file, learned.only_in_source) == ([], [], (), ("eye.0.lens",))
    assert "eye.*.lens" in report.not_checked[-1]
    assert "blk.*.attn_norm shifted by 1" in report.summary[-1]
    for name, weight in learned.in_source_layout.items():
        assert np.linalg.norm(weight.values() - source[name]) <= most_error * np.linalg.norm(source[name]), name
        assert np.array_equal(weight.rows(np.array([-1 % weight.stored.row_count])), weight.rows()[-1:]), name
    causes = {name.removeprefix("net.2."): x.cause for name, x in learned.changes.items() if name.startswith("net.2.")}
    assert (causes["gain"], causes["first.weight"], causes["latent"]) == ("norm_offset", "rope_pairing", "transposed")
    assert (learned.changes["net.2.halved"].scale, "square" in causes) == (0.5, False)
    assert np.array_equal(learned.changes["net.0.gain"].as_stored.values(), source["net.0.gain"] + 1)
    assert learn_map(*models) is learned


def repacked(values):
    return values.reshape(-1, 16, 2).swapaxes(1, 2).reshape(values.shape)


FAULTS = {
    "one block scaled": ({"blk.1.attn_output.weight": lambda x: x / 2}, "tensor_scaled", 1),
    "every block scaled slightly": ({"blk.*.attn_output.weight": lambda x: x * 1.015}, "tensor_scaled", 0),
    "the only one scaled": ({"position_embd.weight": lambda x: x * 1.2}, "tensor_scaled", None),
    "transposed": ({"blk.0.attn_output.weight": np.transpose}, "transposed", 0),
    "misshapen": ({"blk.1.ssm_out.weight": np.transpose}, "transposed", 1),
    "not permuted": ({"blk.0.attn_qkv.weight": lambda x: x[::-1]}, "rope_pairing", 0),
    "a row": ({"blk.0.attn_k_b.weight": assigned((1, 5), 0)}, "tensor_corrupt", 0),
    "a NaN": ({"blk.1.ssm_conv1d.weight": assigned((1, 1), np.nan)}, "nonfinite", 1),
    "the 1 lost": ({"blk.1.attn_norm.weight": lambda x: x - 1}, "norm_offset", 1),
    "the 1 added twice": ({"blk.*.attn_norm.weight": lambda x: x + 1}, "norm_offset", 0),
    "a bias lost": ({"blk.1.attn_qkv.bias": None}, "tensor_missing", 1),
    "half of a fused tensor lost": ({"blk.2.ffn_up_exps.weight": None}, "tensor_missing", 2),
    "the head lost": ({"output.weight": None}, "output_head", None),
    "the vocabulary reordered": ({"token_embd.weight": np.flipud}, "unknown", None),
    "every block's experts": ({"blk.*.ffn_gate_exps.weight": lambda x: x[[0, 2, 1]]}, "expert_order", 0),
    "no expert in its place": ({"blk.*.ffn_down_exps.weight": lambda x: x[[1, 2, 0]]}, "expert_order", 0),
    "every block repacked": ({"blk.*.attn_output.weight": repacked}, "block_layout", 0),
    "every block zeroed": ({"blk.*.attn_output.weight": np.zeros_like}, "zeroed", 0),
}


@pytest.mark.parametrize("name", quick_only(FAULTS, "one block scaled", "a bias lost", "every block's experts"))
def test_a_fault_is_named_and_not_learned(tmp_path, name):
    changes, cause, layer = FAULTS[name]
    assert [(x.finding.cause, x.finding.layer) for x in judged(tmp_path, changes).faults] == [(cause, layer)]


def test_a_matrix_that_cannot_be_paired_prevents_a_pass_and_is_no_fault(tmp_path):
    report = judged(tmp_path, {"blk.*.attn_output.weight": np.sign, "rope_freqs.weight": np.arange(8.0)})
    assert (report.faults, len(report.needed)) == ([], 1)
    assert report.needed[0].endswith("blk.*.attn_output.")
    assert all(name in " ".join(report.not_checked) for name in ("net.*.square", "rope_freqs"))


@pytest.mark.slow
def test_a_slightly_different_source_shows_in_the_order_and_another_is_refused(tmp_path):
    noise = np.random.default_rng(1).normal(0, 0.01, (64, 64))
    report = judged(tmp_path, {"blk.*.attn_output.weight": lambda x: x + noise}, "Q4_0")
    assert (report.faults, "reverse of the source's order" in report.needed[0]) == ([], True)
    with pytest.raises(InputError, match="another model"):
        compare_learned_weights(*opened(tmp_path, source_tensors(64, seed=1), file_tensors(source_tensors(64))))


@pytest.mark.parametrize("name", ["qwen35", "mixtral"])
def test_llama_cpps_own_conversions_pair_without_any_name(tmp_path, pairs, monkeypatch, name):
    monkeypatch.setattr("logitproof.verify.file.weights.learned.sources.ARCHITECTURES", {})
    path = quantized(pairs / f"{name}.gguf", tmp_path / "m.gguf", "q4_0")
    subject = open_subject(name, path, pairs / name, "generic")
    report, learned = compare_learned_weights(subject.source, subject.model), learn_map(subject.source, subject.model)
    assert (report.faults, report.needed, learned.only_in_file, learned.only_in_source) == ([], [], (), ())


@pytest.mark.slow
def test_shifted_norms_are_paired_though_each_is_in_another_block(tmp_path):
    tensors = file_tensors(source := source_tensors(64))
    tensors |= {f"blk.{x}.attn_norm.weight": tensors[f"blk.{(x + 1) % BLOCKS}.attn_norm.weight"] for x in range(BLOCKS)}
    report = compare_learned_weights(*opened(tmp_path, source, tensors))
    assert [each.finding.cause for each in report.faults] == ["tensor_swapped"]
