"""SmolLM3, in which every fourth block has no RoPE."""

from typing import Any

from logitproof.families.gguf_keys import PATTERN, WINDOW
from logitproof.families.limits import Count
from logitproof.families.llama_like import LlamaLike
from logitproof.families.settings import config_key, key, override
from logitproof.families.tiny import TinySizes


def _config_unrotated_layers(model: "SmolLm3") -> frozenset[int]:
    if model.no_rope_layers is None:
        return frozenset(range(model.layers)) - model.all_but_every(model.no_rope_layer_interval)
    if len(model.no_rope_layers) < model.layers:
        raise model.config.error(f"no_rope_layers has too few entries for {model.layers} blocks")
    return frozenset(layer for layer in range(model.layers) if not model.no_rope_layers[layer])


class SmolLm3(LlamaLike):
    architecture = model_type = "smollm3"
    defaults = {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6}
    inert_keys = ["max_window_layers"]
    adjacent_rope = True

    tied_head = override(default=True)
    attention_bias = config_key(False)
    mlp_bias = config_key(False)
    use_sliding_window = config_key(False)
    layer_types = config_key(None)
    window = override(hf="sliding_window", gguf=WINDOW, ignored=True)
    local_layers = override(gguf=PATTERN, ignored=True)
    no_rope_layers: list[int] | None = config_key(None)
    """Despite the name, 1 marks a block with RoPE."""
    no_rope_layer_interval: Count = config_key(4)
    unrotated_layers: frozenset[int] = key(
        _config_unrotated_layers, absent=lambda model: frozenset(range(3, model.layers, 4))
    )

    def unlisted_local_layers(self) -> frozenset[int]:
        return self.unrotated_layers

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        return {"num_hidden_layers": sizes.more_layers}
