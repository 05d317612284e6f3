"""Makes a checkpoint that transformers 5 saved look as its family's publisher ships it, which engines expect."""

from typing import Any

import torch

from logitproof.families.rope_config import GLOBAL, LOCAL

_BESIDE_THE_SCALING = ("rope_theta", "partial_rotary_factor")
_MXFP4_BLOCK, _MXFP4_SPREAD, _MXFP4_BIAS = 32, 3, 127
_NOT_IN_MXFP4 = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def published_config(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Adds the older spellings, and the keys that were `given` and that transformers dropped.

    Many engines read only those, and take a default where one is absent.
    """
    if "text_config" in saved:
        inner = published_config(saved["text_config"], given) | {"tie_word_embeddings": saved["tie_word_embeddings"]}
        return saved | {"text_config": inner}
    added = {"torch_dtype": saved.get("dtype"), **_older_rope(saved)}
    if saved["model_type"] == "gpt_oss":
        added["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": _NOT_IN_MXFP4}
    return given | added | saved


def _older_rope(config: dict[str, Any]) -> dict[str, Any]:
    rope, older = config.get("rope_parameters"), {}
    # These two have several kinds of RoPE, which the older keys cannot state.
    if not rope or config["model_type"].startswith(("gemma4", "deepseek_v4")):
        return {}
    if GLOBAL in rope:
        if config["model_type"].startswith("gemma3"):
            older["rope_local_base_freq"] = rope[LOCAL]["rope_theta"]
        rope = rope[GLOBAL]
    older |= {key: rope[key] for key in _BESIDE_THE_SCALING if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in _BESIDE_THE_SCALING}
    is_scaled = scaling.keys() - {"rope_type", "type"}
    return older | {"rope_scaling": {"type": scaling["rope_type"], **scaling} if is_scaled else None}


def published_tensors(model_type: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    if model_type == "gpt2":
        return {name.removeprefix("transformer."): values for name, values in tensors.items()}
    if model_type == "qwen3_5_moe_text":
        return _with_fused_experts(tensors)
    return _with_mxfp4_experts(tensors) if model_type == "gpt_oss" else tensors


def _with_fused_experts(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    fused = {name: values for name, values in tensors.items() if ".experts." not in name}
    for block in {name.partition(".experts.")[0] for name in tensors.keys() - fused.keys()}:
        experts = range(len(tensors[f"{block}.gate.weight"]))
        gate, up, down = (
            torch.stack([tensors[f"{block}.experts.{number}.{role}_proj.weight"] for number in experts])
            for role in ("gate", "up", "down")
        )
        fused |= {f"{block}.experts.gate_up_proj": torch.cat([gate, up], 1), f"{block}.experts.down_proj": down}
    return fused


def _with_mxfp4_experts(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    packed, generator = dict(tensors), torch.Generator().manual_seed(0)
    for name in (each for each in tensors if each.endswith(("gate_up_proj", "down_proj"))):
        # Random MXFP4 codes take the experts' place, with scales that keep the size of their values.
        experts, inputs, outputs = packed.pop(name).shape
        shape, exponent = (
            (experts, outputs, inputs // _MXFP4_BLOCK),
            (tensors[name].std() / _MXFP4_SPREAD).log2().round(),
        )
        packed[f"{name}_blocks"] = torch.randint(256, (*shape, _MXFP4_BLOCK // 2), generator=generator).byte()
        packed[f"{name}_scales"] = (_MXFP4_BIAS + exponent - torch.randint(2, shape, generator=generator)).byte()
    return packed
