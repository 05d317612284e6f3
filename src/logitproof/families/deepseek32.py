"""DeepSeek-V3.2 and GLM-5, which are DeepSeek-V3 with an indexer that chooses the keys of each query."""

import math
import re
from dataclasses import replace
from typing import Any, ClassVar, Literal

from logitproof.families.approximations import has_near_epsilon
from logitproof.families.deepseek2 import DeepSeekV3, leading_dense_layers
from logitproof.families.indexer import WithIndexer
from logitproof.families.limits import Size, SizeOrZero
from logitproof.families.places import LLAMA_BLOCK
from logitproof.families.settings import config_key, key, override
from logitproof.families.tensor_map import Place
from logitproof.families.tiny import TinySizes
from logitproof.graph.builder import Builder, Tap
from logitproof.graph.operators import LayerNorm, Norm
from logitproof.graph.rope import Yarn
from logitproof.graph.step import Op
from logitproof.graph.taps import tap_name
from logitproof.layers.indexer import token_indexer
from logitproof.layers.latent_attention import latent_attention
from logitproof.layers.residual import project

_INDEXER_TYPES = "attention.indexer.types"
_OF_AN_INDEXER = re.compile(r"(?:blk|model\.layers)\.(\d{1,4})\.(?:self_attn\.)?indexer\..*")


def _config_dense_layers(model: "DeepSeekV32") -> int:
    return leading_dense_layers(model) if model.mlp_layer_types else model.first_k_dense_replace


class DeepSeekV32(WithIndexer, DeepSeekV3):
    architecture, model_type = "deepseek32", "deepseek_v32"
    defaults = {"max_position_embeddings": 163840}
    overriding_names = {"num_experts": "n_routed_experts"}
    block = {
        **LLAMA_BLOCK,
        "index_q": ("self_attn.indexer.wq_b", "indexer.attn_q_b"),
        "index_k": ("self_attn.indexer.wk", "indexer.attn_k"),
        "index_k_norm": ("self_attn.indexer.k_norm", "indexer.k_norm"),
        "index_weights": ("self_attn.indexer.weights_proj", Place("indexer.proj", float32=True)),
    }
    prediction_blocks, usual_gating = "kept", "sigmoid"
    llamacpp_labels = {"selection": "top_k"}
    adjacent_index_rope: ClassVar[bool] = False

    query_rank: Size = override(read=None)
    gating = override(needed=True)
    layer_types: list[Literal["indexed_attention"]] | None = config_key(None)
    mlp_layer_types: list[str] | None = config_key(None)
    first_k_dense_replace: SizeOrZero = config_key()
    dense_layers = override(hf=_config_dense_layers)
    index_epsilon: float = key(default=1e-6)
    sharing_layers: frozenset[int] = frozenset()
    """These blocks have no indexer, and use the selection of the last block that has one."""

    @staticmethod
    def approximates(wanted: Op, found: Op) -> bool:
        return isinstance(wanted, Norm) and has_near_epsilon(wanted, found)

    def yarn_divisor(self, yarn: Yarn, growth: float) -> float:
        return 1 + growth * math.log(max(yarn.factor, 1))

    def mix(self, g: Builder, x: Tap, layer: int) -> Tap:
        def select(low: Tap) -> Tap:
            if layer in self.sharing_layers:
                return tap_name(max(set(range(layer)) - self.sharing_layers), "selection")
            rope = replace(self.rope, adjacent=self.adjacent_index_rope)
            return token_indexer(g, x, low, self.indexer, rope, LayerNorm(epsilon=self.index_epsilon))

        return project(g, "attn", latent_attention(g, x, self.attention, select))

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        # With few heads, keys would tie at a score of zero, and each engine breaks a tie in its own way.
        indexer = {"index_n_heads": 16, "index_head_dim": 64, "index_topk": 12 + sizes.window // 4}
        # llama.cpp's converter drops `mscale`, and llama.cpp then takes it to be 1.
        yarn = sizes.yarn | {"mscale": 1.0, "mscale_all_dim": 1.0}
        others = {"num_hidden_layers": 2, "scoring_func": "sigmoid", "rope_parameters": yarn}
        return DeepSeekV3.tiny(sizes) | indexer | others


def _sharing(layers: int, period: int, offset: int) -> frozenset[int]:
    return frozenset(layer for layer in range(layers) if max(layer - offset + 1, 0) % period)


def _config_sharing_layers(model: "GlmMoeDsa") -> frozenset[int]:
    if (kinds := model.indexer_types or model.index_topk_pattern) is None:
        return _sharing(model.layers, max(model.index_topk_freq, 1), model.index_skip_topk_offset)
    return model.layers_of_type(kinds, "shared", "S")


def _read_sharing_layers(model: "GlmMoeDsa") -> frozenset[int]:
    """Without the key, llama.cpp tells GLM-5.2 by its context length."""
    if (flags := model.keys.array(_INDEXER_TYPES)) is None:
        return _sharing(model.layers, 4 if model.context_length >= 2**20 else 1, offset=3)
    if len(flags) != model.layers:
        raise model.keys.error(_INDEXER_TYPES, f"{len(flags)} values for {model.layers} blocks")
    return frozenset(layer for layer, has_indexer in enumerate(flags) if not has_indexer)


class GlmMoeDsa(DeepSeekV32):
    architecture, model_type = "glm-dsa", "glm_moe_dsa"
    defaults = {"vocab_size": 154880, "hidden_size": 6144, "intermediate_size": 12288, "num_hidden_layers": 78}
    defaults |= {"num_attention_heads": 64, "max_position_embeddings": 202752, "rms_norm_eps": 1e-5}
    defaults |= {"q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32}
    defaults |= {"n_group": 1, "topk_group": 1}
    inert_keys = [
        *DeepSeekV3.inert_keys,
        "indexer_rope_interleave",
        "index_share_for_mtp_iteration",
        "moe_router_dtype",
    ]
    adjacent_index_rope = True

    gating = override(needed=False)
    # llama.cpp sets neither of these two for this architecture.
    scale_growth = override(gguf=None, absent=0.0)
    index_epsilon = override(absent=0.0)
    indexer_types: list[Literal["full", "shared"]] | None = config_key(None)
    index_topk_pattern: str | list[str] | None = config_key(None)
    index_topk_freq: int = config_key(1)
    index_skip_topk_offset: int = config_key(2)
    sharing_layers = key(
        _config_sharing_layers,
        _INDEXER_TYPES,
        read=_read_sharing_layers,
        write=lambda model: [layer not in model.sharing_layers for layer in range(model.layers)],
    )

    def check(self) -> None:
        super().check()
        if 0 in self.sharing_layers:
            self.refuse("the first block has no indexer, and no earlier block to share one with", _INDEXER_TYPES)

    def is_idle(self, name: str) -> bool:
        found = _OF_AN_INDEXER.fullmatch(name)
        return int(found[1]) in self.sharing_layers if found else super().is_idle(name)

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        blocks = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
        return DeepSeekV32.tiny(sizes) | blocks | {"n_group": 1, "topk_group": 1, "rope_parameters": sizes.rope}
