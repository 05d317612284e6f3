"""Faults planted in a float32 GGUF, before it is quantized, or in its source."""

import re

import numpy as np
from gguf import PoolingType

from logitproof.contract.planting.draft import NOWHERE, Draft, FilePlanter, block_of, changed
from logitproof.contract.planting.registry import Planters
from logitproof.families.gguf_keys import LAYER_NORM_EPSILON, RMS_EPSILON, WINDOW
from logitproof.families.tiny import CONTEXT, VOCABULARY
from logitproof.formats.files import read_json_object
from logitproof.formats.stored import Array
from logitproof.graph.compression import Compress
from logitproof.graph.operators import Activate, Gate, Route, Scores
from logitproof.graph.rope import Rope
from logitproof.graph.taps import tap_name

_MATRIX = r"blk\.\d+\.(attn_(q|k|v|qkv|output)|ffn_(gate|up|down)(_exps)?|ssm_out)\.weight"
_FIXED_ROTATED_PART = ("deepseek2", "deepseek32", "glm-dsa", "gemma4", "lfm2", "lfm2moe")
_ROTATING_NEIGHBOURS = ("llama", "mistral3", "smollm3", "granite", "granitemoe", "granitehybrid", "nemotron_h_moe")
plants = Planters[FilePlanter]()


def _permuted(rows: Array, heads: int, undo: bool = False) -> Array:
    shape = (heads, -1, 2) if undo else (heads, 2, -1)
    return np.asarray(rows[np.arange(len(rows)).reshape(shape).swapaxes(1, 2).ravel()])


def _first_global_block(draft: Draft) -> int | None:
    """Returns the first block that the usual RoPE keys reach."""
    if draft.get("rope.freq_base_swa"):
        return draft.first(Scores, lambda op: not op.window)
    return draft.first(Rope, lambda op: op.applied)


def _first_scaled_block(draft: Draft) -> int | None:
    return draft.first(Compress) or _first_global_block(draft)


@plants("rope_pairing")
def the_other_familys_order(draft: Draft) -> int | None:
    blocks, widths = [], draft.graph.widths
    for name, values in draft.tensors.items():
        part, block = re.fullmatch(r"blk\.\d+\.attn_(q|k|qkv)\.\w+", name), name.partition(".attn")[0]
        if part and f"{block}.scores" in draft.graph and not {f"{block}.latent", f"{block}.attn_gate"} & widths.keys():
            rows = sum(widths[f"{block}.{role}"] for role in part[1].removesuffix("v"))
            heads = rows // draft.graph.ops(Scores)[f"{block}.scores"].head_size
            values[:rows] = _permuted(values[:rows], heads, undo=draft.architecture in _ROTATING_NEIGHBOURS)
            blocks.append(block_of(name))
    return min(blocks, default=None)


@plants("rope_pairing")
def one_k_permuted_as_one_head(draft: Draft) -> int | None:
    name = draft.pick(r"blk\.\d+\.attn_k\.weight")
    return changed(draft, name, lambda rows: _permuted(rows, 1) if len(rows) > 32 else rows[::-1])


@plants("rope_base")
def another_base(draft: Draft) -> int | None:
    if draft.get("rope.freq_base"):
        draft.set("rope.freq_base", 3e4 if draft.get("rope.freq_base") == 1e4 else None)
    return _first_global_block(draft)


@plants("rope_base")
def another_local_base(draft: Draft) -> int | None:
    if draft.get("rope.freq_base_swa") in (None, draft.get("rope.freq_base")):
        return None
    draft.set("rope.freq_base_swa", draft.get("rope.freq_base"))
    return 0


@plants("rope_scaling")
def other_factors(draft: Draft) -> int | None:
    tensors = draft.tensors
    # Latent attention takes its scale from the same keys, which would make two faults.
    if draft.has_latent_attention and (draft.architecture != "deepseek2" or draft.get("rope.scaling.factor")):
        return None
    if "rope_factors_long.weight" in tensors:
        tensors["rope_factors_long.weight"] = tensors["rope_factors_short.weight"]
    elif tensors.pop("rope_freqs.weight", None) is None:
        draft.set("rope.scaling.factor", 3.0)
    return _first_scaled_block(draft)


@plants("rope_scaling")
def another_magnitude(draft: Draft) -> int | None:
    if draft.has_latent_attention or draft.architecture in ("deepseek4", "gemma4"):
        return None
    draft.set("rope.scaling.attn_factor", 1.05)
    return _first_global_block(draft)


@plants("rotary_dim")
def another_rotated_part(draft: Draft) -> int | None:
    if (first := draft.first(Rope, lambda op: op.applied)) is None or draft.architecture in _FIXED_ROTATED_PART:
        return None
    whole, rotated = draft.graph.ops(Rope)[tap_name(first, "q_rope")].head_size, draft.get("rope.dimension_count")
    draft.set("rope.dimension_count", size := whole if rotated < whole else whole // 2)
    for name in [name for name in draft.tensors if name.startswith("rope_")]:
        draft.tensors[name] = np.resize(draft.tensors[name], size // 2)
    return first


@plants("norm_epsilon")
def another_epsilon(draft: Draft) -> int:
    key = RMS_EPSILON if draft.get(RMS_EPSILON) else LAYER_NORM_EPSILON
    draft.set(key, 1e-6 if draft.get(key) > 2e-6 else 1e-5)
    return 0


@plants("norm_offset")
def one_added_or_lost(draft: Draft) -> int:
    offset = draft.random.choice([1, -1])
    draft.tensors |= {name: values + offset for name, values in draft.tensors.items() if name.endswith("norm.weight")}
    return 0


@plants("attention_scale")
def a_source_with_another_scale(draft: Draft) -> int | None:
    if draft.architecture not in ("gemma2", "gemma3"):
        return None
    draft.edit_source("config.json", query_pre_attn_scalar=draft.get("attention.key_length") // 2)
    draft.blame = "engine"
    return 0


@plants("attention_scale")
def another_scale(draft: Draft) -> int | None:
    if not draft.architecture.startswith(("gemma2", "gemma3", "granite")):
        return None
    draft.set("attention.scale", 0.11)
    return draft.first(Scores)


@plants("metadata")
def a_key_that_nothing_reads(draft: Draft) -> int | None:
    """Only Gemma and Granite have these settings, in llama.cpp and in transformers alike."""
    if draft.architecture.startswith(("gemma", "granite")):
        return None
    draft.set(*draft.random.choice([("attention.scale", 0.11), ("final_logit_softcapping", 30.0)]))
    draft.is_warning = True
    return NOWHERE


@plants("metadata")
def an_array_for_more_blocks(draft: Draft) -> int:
    key = draft.random.choice(["attention.head_count_kv", "feed_forward_length"])
    draft.set(key, [int(np.max(draft.get(key) or 1))] * (draft.get("block_count") + 1))
    return NOWHERE


@plants("metadata")
def a_counted_block_that_is_absent(draft: Draft) -> int:
    draft.set("block_count", draft.get("block_count") + 1)
    return NOWHERE


@plants("context_length")
def a_shorter_context(draft: Draft) -> int | None:
    if draft.get("rope.scaling.type") == "longrope":
        return None
    if "position_embd.weight" in draft.tensors:
        draft.tensors["position_embd.weight"] = draft.tensors["position_embd.weight"][: CONTEXT // 2]
    draft.set("context_length", CONTEXT // 2)
    draft.is_warning = True
    return NOWHERE


@plants("pooling")
def pooling_lost_or_changed(draft: Draft) -> int:
    draft.write_to_source("modules.json", [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}])
    draft.write_to_source("1_Pooling/config.json", {"pooling_mode_lasttoken": True})
    if draft.random.random() < 1 / 2:
        draft.set("pooling_type", int(PoolingType.MEAN))
    return NOWHERE


@plants("block_layout")
def neighbours_packed_into_one_byte(draft: Draft) -> int | None:
    """ggml puts a block's first half into the low bits of its bytes, and its second half into the high ones."""
    draft.needs_quantizing = True
    return changed(draft, draft.pick(_MATRIX), lambda each: each.reshape(-1, 16, 2).swapaxes(1, 2).reshape(each.shape))


@plants("causal_mask")
def no_mask(draft: Draft) -> int | None:
    if draft.has_latent_attention or draft.architecture in ("deepseek4", "lfm2", "lfm2moe"):
        return None
    draft.set("attention.causal", draft.is_encoder)
    return draft.first(Scores)


@plants("sliding_window")
def another_window(draft: Draft) -> int | None:
    """Widens the window. A model without one gets a window that only the longest prompt reaches."""
    if not (draft.get(WINDOW) or draft.architecture in ("llama", "qwen2", "qwen3", "qwen3moe", "phi3", "olmo2")):
        return None
    draft.set("attention.sliding_window", (draft.get("attention.sliding_window") or CONTEXT - 2) + 1)
    return 0


@plants("softcap")
def another_cap(draft: Draft) -> int | None:
    if not draft.architecture.startswith("gemma"):
        return None
    in_block = bool(draft.get("attn_logit_softcapping"))
    draft.set("attn_logit_softcapping" if in_block else "final_logit_softcapping", None if in_block else 30.0)
    return 0 if in_block else NOWHERE


@plants("activation")
def a_source_with_erf_gelu(draft: Draft) -> int | None:
    if draft.architecture in ("lfm2", "lfm2moe", "gpt-oss", "granitehybrid", "deepseek4"):
        return None
    keys = ("hidden_activation", "mlp_hidden_act", "activation_function", "hidden_act")
    config = read_json_object(draft.source / "config.json")
    text = config.get("text_config", config)
    text[next(key for key in keys if key in text)] = "gelu"
    draft.write_to_source("config.json", config)
    # Where llama.cpp's GELU is the only one that these models ever get, the difference is a warning.
    draft.blame, draft.is_warning = "engine", draft.architecture in ("gpt2", "gptneox", "bert")
    return draft.first(Activate, lambda op: not isinstance(op, Gate))


@plants("output_head")
def another_head(draft: Draft) -> int | None:
    if draft.is_encoder:
        return None
    if draft.tensors.pop("output.weight", None) is None:
        draft.tensors["output.weight"] = draft.tensors["token_embd.weight"][::-1]
    return NOWHERE


@plants("expert_order")
def experts_in_text_order(draft: Draft) -> int | None:
    names = [name for name in draft.tensors if "_exps" in name and not name.endswith(".scale")]
    draft.tensors |= {name: draft.tensors[name][sorted(range(draft.get("expert_count")), key=str)] for name in names}
    return draft.first(Route)


@plants("router")
def another_routing(draft: Draft) -> int | None:
    # A table of experts has a column for each that a token uses.
    if not draft.get("expert_count") or draft.get("hash_layer_count"):
        return None
    changes = [("expert_used_count", 1)]
    if draft.architecture == "qwen3moe":
        changes.append(("expert_weights_norm", False))
    draft.set(*draft.random.choice(changes))
    return draft.first(Route)


@plants("transposed")
def a_square_matrix_transposed(draft: Draft) -> int | None:
    name = draft.pick(_MATRIX, lambda values: values.shape[-1] == values.shape[-2])
    return changed(draft, name, lambda values: values.swapaxes(-1, -2))


@plants("tensor_swapped")
def two_tensors_exchanged(draft: Draft) -> int | None:
    first = draft.pick(_MATRIX + r"|blk\.\d+\.(attn|ffn)_norm\.weight") or ""
    ours = draft.tensors[first]
    second = draft.pick(r"blk\..*\.weight", lambda values: values.shape == ours.shape and values is not ours)
    if second is None:
        return None
    draft.tensors[first], draft.tensors[second] = draft.tensors[second], ours
    return min(block_of(first), block_of(second))


@plants("tensor_scaled")
def a_tensor_scaled(draft: Draft) -> int | None:
    factor = draft.random.choice([0.5, 1.2, 8])
    return changed(draft, draft.pick(_MATRIX + r"|token_embd\.weight"), lambda values: values * factor)


@plants("tensor_missing")
def biases_or_a_norm_dropped(draft: Draft) -> int | None:
    names = [name for name in draft.tensors if re.fullmatch(r"blk\.\d+\.(attn|ffn)_(?!.*norm).*\.bias", name)] or [
        draft.pick(r"blk\..*norm\.weight") or ""
    ]
    for name in names:
        del draft.tensors[name]
    return block_of(names[0])


@plants("tensor_corrupt")
def some_rows_damaged(draft: Draft) -> int | None:
    def damage(values: Array) -> Array:
        rows = values.reshape(-1, values.shape[-1])
        rows[draft.random.sample(range(len(rows)), 2)] *= -1
        return values

    return changed(draft, draft.pick(_MATRIX), damage)


@plants("tensor_corrupt")
def an_unused_embedding_row_damaged(draft: Draft) -> int:
    draft.tensors["token_embd.weight"][VOCABULARY - 1] = 0
    return NOWHERE


@plants("nonfinite")
def a_nan_in_a_block(draft: Draft) -> int:
    draft.spoiled.append(draft.pick(_MATRIX + r"|token_embd\.weight") or "")
    return block_of(draft.spoiled[-1])


@plants("unknown")
def a_tensor_of_another_model(draft: Draft) -> int | None:
    noise = np.random.default_rng(draft.random.getrandbits(32))
    return changed(draft, draft.pick(_MATRIX), lambda values: noise.normal(0, values.std(), values.shape))
