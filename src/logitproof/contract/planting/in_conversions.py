"""Faults of a converter that only some families allow, planted in a float32 GGUF."""

import re
from collections.abc import Callable

import numpy as np

from logitproof.contract.planting.draft import NOWHERE, Draft, FilePlanter, block_of, changed
from logitproof.contract.planting.registry import Planters
from logitproof.formats.stored import Array
from logitproof.graph.compression import SelectTokens
from logitproof.graph.operators import Route

plants = Planters[FilePlanter]()


def _each_changed(draft: Draft, pattern: str, change: Callable[[Array], Array]) -> int | None:
    blocks = [
        changed(draft, name, change) for name in list(draft.tensors) if re.fullmatch(rf"blk\.\d+\.({pattern})", name)
    ]
    return blocks[0] if blocks else None


def _dropped(draft: Draft, pattern: str) -> int | None:
    if name := draft.pick(rf"blk\.\d+\.({pattern})"):
        del draft.tensors[name]
    return block_of(name) if name else None


@plants("tensor_scaled")
def the_decays_exp_lost(draft: Draft) -> int | None:
    return _each_changed(draft, "ssm_a", lambda rates: np.log(-rates))


@plants("gqa_mapping")
def value_heads_left_grouped(draft: Draft) -> int | None:
    if not any(step.role == "context_in_turns" for step in draft.graph.steps):
        return None
    key_heads, heads, width = (draft.get(f"ssm.{key}") for key in ("group_count", "time_step_rank", "inner_size"))

    def grouped(values: Array) -> Array:
        last = values[-width:]
        last[:] = last.reshape(heads // key_heads, key_heads, -1).swapaxes(0, 1).reshape(last.shape).copy()
        return values

    _each_changed(draft, r"ssm_out\.weight", lambda values: grouped(values.T.copy()).T)
    return _each_changed(draft, r"ssm_a|(attn_qkv|attn_gate|ssm_(alpha|beta|conv1d|dt))\.\w+", grouped)


@plants("transposed")
def the_kernel_reversed(draft: Draft) -> int | None:
    return changed(draft, draft.pick(r"blk\.\d+\.(ssm_conv1d|shortconv\.conv)\.weight"), lambda values: values[:, ::-1])


@plants("transposed")
def the_latent_split_not_transposed(draft: Draft) -> int | None:
    return _each_changed(draft, r"attn_k_b\.weight", lambda values: values.swapaxes(1, 2).reshape(values.shape))


@plants("tensor_missing")
def sinks_lost(draft: Draft) -> int | None:
    return _dropped(draft, r"attn_sinks\.weight")


@plants("router")
def the_routers_bias_lost(draft: Draft) -> int | None:
    return _dropped(draft, r"exp_probs_b\.bias")


@plants("router")
def the_expert_groups_lost(draft: Draft) -> int | None:
    draft.keys.pop(draft.key("expert_group_count"), None)
    draft.keys.pop(draft.key("expert_group_used_count"), None)
    return draft.first(Route, lambda op: op.groups > 1)


@plants("router")
def the_routers_scale_lost(draft: Draft) -> int | None:
    draft.set("expert_weights_scale", 1.0)
    return draft.first(Route, lambda op: op.scale != 1)


@plants("activation")
def the_clamp_lost(draft: Draft) -> int | None:
    if not draft.get("swiglu_clamp_exp"):
        return None
    for key in ("swiglu_clamp_exp", "swiglu_clamp_shexp"):
        draft.set(key, [0.0] * draft.graph.layers)
    return 0


@plants("tensor_scaled")
def a_multiplier_lost(draft: Draft) -> int | None:
    if not draft.get("residual_scale"):
        return None
    draft.set(key := draft.random.choice(["residual_scale", "embedding_scale", "logit_scale"]), 1.0)
    return 0 if key == "residual_scale" else NOWHERE


@plants("sliding_window")
def another_number_of_selected_keys(draft: Draft) -> int | None:
    if (first := draft.first(SelectTokens)) is not None:
        draft.set("attention.indexer.top_k", 2 * draft.get("attention.indexer.top_k"))
    return first


@plants("sliding_window")
def the_indexer_turned_off(draft: Draft) -> int | None:
    if draft.architecture != "qwen4exp":
        return None
    draft.set("attention.compress_ratios", [0] * draft.graph.layers)
    return draft.first(SelectTokens)


@plants("eos")
def ngrams_cut_at_another_token(draft: Draft) -> int | None:
    if draft.get("ple.eos_token_id") is None:
        return None
    draft.set("ple.eos_token_id", draft.get("ple.eos_token_id") + 1)
    return 0
