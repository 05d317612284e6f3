"""The names of the tensors that a forward pass shows."""

import re

BLOCK_ROLES = (
    *("attn_norm", "q", "k", "v", "q_norm", "k_norm", "q_rope", "k_rope", "cache_k", "cache_v", "scores", "probs"),
    *("context", "attn_proj", "attn_out", "resid_mid", "ffn_norm", "router", "routing", "gate", "up", "act"),
    *("ffn_proj", "ffn_out", "resid_post"),
)
"""Of all families, in the order of computation."""
CACHE_ROLES = ("cache_k", "cache_v")
HEAD_ROLES = ("scores", "probs")
"""Shaped `[heads, tokens, keys]`; every other tap is `[tokens, width]`."""
STREAM = "stream"
"""Stands for the residual stream that enters a block or the head."""
EMBED_STAGE = -1
"""A pass runs in stages: this one, then each block by its number, then the head as one more."""

_BLOCK = re.compile(r"blk\.([0-9]{1,4})\.")
_ORDER = {role: index for index, role in enumerate(("embed", *BLOCK_ROLES, "final_norm", "logits"))}


def tap_name(layer: int | None, role: str) -> str:
    return role if layer is None else f"blk.{layer}.{role}"


def layer_of(tap: str) -> int | None:
    """It also takes a GGUF tensor's name, which may be any text."""
    block = _BLOCK.match(tap)
    return int(block[1]) if block else None


def role_of(tap: str) -> str:
    return tap.split(".", 3)[2 if _BLOCK.match(tap) else 0]


def expert_of(weight: str) -> int | None:
    parts = weight.split(".")
    return int(parts[3]) if len(parts) > 3 and parts[3].isdigit() else None


def tap_of(weight: str) -> str:
    return tap_name(layer_of(weight), role_of(weight))


def order_of(tap: str) -> tuple[float, int]:
    """Sorts taps as they are computed."""
    layer = layer_of(tap)
    outside = EMBED_STAGE if tap == "embed" else float("inf")
    return outside if layer is None else layer, _ORDER[role_of(tap)]
