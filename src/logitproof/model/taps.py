"""The names of the tensors that a forward pass shows."""

BLOCK_ROLES = (
    *("attn_norm", "q", "k", "v", "q_rope", "k_rope", "scores", "probs", "context", "attn_out", "resid_mid"),
    *("ffn_norm", "gate", "up", "act", "ffn_out", "resid_post"),
)
CACHE_ROLES = ("cache_k", "cache_v")
HEAD_ROLES = ("scores", "probs")
"""Shaped `[heads, tokens, keys]`; every other tap is `[tokens, width]`."""

PRODUCT_INPUTS = {
    "q": "attn_norm",
    "k": "attn_norm",
    "v": "attn_norm",
    "attn_out": "context",
    "gate": "ffn_norm",
    "up": "ffn_norm",
    "ffn_out": "act",
    "logits": "final_norm",
}
"""The taps that are a product with a weight matrix, and the tap that each multiplies."""


def tap_name(layer: int, role: str) -> str:
    return f"blk.{layer}.{role}"


def tap_names(layers: int, cached: bool = False) -> tuple[str, ...]:
    """Every tap, in the order of computation."""
    split = BLOCK_ROLES.index("scores")
    roles = (*BLOCK_ROLES[:split], *(CACHE_ROLES if cached else ()), *BLOCK_ROLES[split:])
    return (
        "embed",
        *(tap_name(layer, role) for layer in range(layers) for role in roles),
        "final_norm",
        "logits",
    )


def layer_of(tap: str) -> int | None:
    return int(tap.split(".")[1]) if tap.startswith("blk.") else None


def role_of(tap: str) -> str:
    return tap.split(".")[2] if tap.startswith("blk.") else tap
