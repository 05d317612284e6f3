"""Llama, and the models that share its architecture, such as SmolLM2."""

from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from logitproof.errors import InputError
from logitproof.formats.files import read_json_object
from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.gguf_writer import Plain
from logitproof.formats.stored import Array
from logitproof.formats.validation import validated
from logitproof.model.config_keys import unread_keys
from logitproof.model.family import Config, Family
from logitproof.model.gguf_keys import MAX_COUNT, ROPE_FACTORS, ArchitectureKeys
from logitproof.model.rope import Rope
from logitproof.model.spec import Spec, grouped_heads, head_problem

_ATTENTION = frozenset({"q", "k", "v", "attn_out"})
_FFN = frozenset({"gate", "up", "ffn_out"})

Size = Annotated[int, Field(gt=0, lt=2**32)]
Count = Annotated[int, Field(gt=0, le=MAX_COUNT)]


class _Checkpoint(BaseModel):
    """The defaults are transformers'."""

    model_config = ConfigDict(extra="allow")

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: Annotated[float, Field(ge=0, lt=1e38)] = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    is_causal: Literal[True] = True
    rope_parameters: Rope

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Before version 5, transformers spread these over `rope_theta` and `rope_scaling`."""
        config = dict(config)
        theta = config.pop("rope_theta", 10000.0)
        rope = config.pop("rope_scaling", None) or config.get("rope_parameters") or {}
        if isinstance(rope, dict):
            rope = {"rope_type": rope.get("type", "default"), "rope_theta": theta} | rope
            rope.pop("type", None)
        return config | {"rope_parameters": rope}


def _from_config(path: Path) -> Config:
    config = validated(_Checkpoint, read_json_object(path), path)
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_size = config.head_dim or config.hidden_size // heads
    if problem := head_problem(heads, kv_heads, head_size):
        raise InputError(f"{path}: {problem}")
    spec = Spec(
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        ffn_width=config.intermediate_size,
        layers=config.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        head_map=grouped_heads(heads, kv_heads),
        context_length=config.max_position_embeddings,
        norm_epsilon=float(np.float32(config.rms_norm_eps)),
        rope_base=float(np.float32(config.rope_parameters.rope_theta)),
        rope_factors=config.rope_parameters.factors(head_size),
        causal=True,
        tied_head=config.tie_word_embeddings,
    )
    biased = (_ATTENTION if config.attention_bias else frozenset()) | (_FFN if config.mlp_bias else frozenset())
    return Config(spec, biased, unread_keys(config.model_extra or {}, path))


def _to_config(spec: Spec, biased_roles: frozenset[str]) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.width,
        "intermediate_size": spec.ffn_width,
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_size,
        "max_position_embeddings": spec.context_length,
        "rms_norm_eps": spec.norm_epsilon,
        "rope_parameters": {"rope_type": "default", "rope_theta": spec.rope_base},
        "tie_word_embeddings": spec.tied_head,
        "attention_bias": bool(biased_roles & _ATTENTION),
        "mlp_bias": bool(biased_roles & _FFN),
    }


def _from_gguf(file: GGUFFile) -> Spec:
    """The defaults are llama.cpp's."""
    keys = ArchitectureKeys(file)
    width = keys.size("embedding_length")
    heads = keys.count("attention.head_count")
    kv_heads = keys.count("attention.head_count_kv", heads)
    head_size = keys.count("attention.key_length", width // heads)
    if problem := head_problem(heads, kv_heads, head_size):
        raise keys.error("attention.head_count", problem)
    keys.require("attention.value_length", head_size, default=width // heads)
    keys.require("rope.dimension_count", head_size, default=head_size)
    keys.require("expert_count", 0, default=0)
    keys.require("expert_used_count", 0, default=0)
    spec = Spec(
        vocab_size=keys.vocab_size(),
        width=width,
        ffn_width=keys.size("feed_forward_length"),
        layers=keys.count("block_count"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        head_map=grouped_heads(heads, kv_heads),
        context_length=keys.size("context_length"),
        norm_epsilon=keys.real("attention.layer_norm_rms_epsilon", zero_allowed=True),
        rope_base=keys.real("rope.freq_base", 10000.0),
        rope_factors=keys.rope_factors(head_size // 2),
        causal=keys.flag("attention.causal", True),
        tied_head="output.weight" not in file.tensors,
    )
    keys.refuse_unread()
    return spec


def _to_gguf(spec: Spec) -> tuple[dict[str, Plain], dict[str, Array]]:
    keys: dict[str, Plain] = {
        "vocab_size": spec.vocab_size,
        "block_count": spec.layers,
        "context_length": spec.context_length,
        "embedding_length": spec.width,
        "feed_forward_length": spec.ffn_width,
        "attention.head_count": spec.heads,
        "attention.head_count_kv": spec.kv_heads,
        "attention.key_length": spec.head_size,
        "attention.value_length": spec.head_size,
        "attention.layer_norm_rms_epsilon": spec.norm_epsilon,
        "rope.dimension_count": spec.head_size,
        "rope.freq_base": spec.rope_base,
    }
    if len(set(spec.rope_factors)) > 1:
        return keys, {ROPE_FACTORS: np.array(spec.rope_factors, np.float32)}
    if spec.rope_factors[0] != 1:
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": spec.rope_factors[0]}
    return keys, {}


LLAMA = Family(
    architecture="llama",
    model_types=("llama",),
    names={
        "embed": ("model.embed_tokens", "token_embd"),
        "attn_norm": ("model.layers.{}.input_layernorm", "blk.{}.attn_norm"),
        "q": ("model.layers.{}.self_attn.q_proj", "blk.{}.attn_q"),
        "k": ("model.layers.{}.self_attn.k_proj", "blk.{}.attn_k"),
        "v": ("model.layers.{}.self_attn.v_proj", "blk.{}.attn_v"),
        "attn_out": ("model.layers.{}.self_attn.o_proj", "blk.{}.attn_output"),
        "ffn_norm": ("model.layers.{}.post_attention_layernorm", "blk.{}.ffn_norm"),
        "gate": ("model.layers.{}.mlp.gate_proj", "blk.{}.ffn_gate"),
        "up": ("model.layers.{}.mlp.up_proj", "blk.{}.ffn_up"),
        "ffn_out": ("model.layers.{}.mlp.down_proj", "blk.{}.ffn_down"),
        "final_norm": ("model.norm", "output_norm"),
        "logits": ("lm_head", "output"),
    },
    adjacent_rope=True,
    from_config=_from_config,
    from_gguf=_from_gguf,
    to_config=_to_config,
    to_gguf=_to_gguf,
)
