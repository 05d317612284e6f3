"""The names of a pass's values. A tap in a block is `blk.`, the block's number, and its role: `blk.3.q_rope`."""

import re

TOKENS = "token_ids"
"""The one value that no step makes."""
EMBED_STAGE = -1
"""A pass runs in stages: this one, then each block by its number, then the head as one more."""

_BLOCK = re.compile(r"blk\.([0-9]{1,4})\.")


def tap_name(layer: int | None, role: str) -> str:
    return role if layer is None else f"blk.{layer}.{role}"


def layer_of(tap: str) -> int | None:
    """Returns the block number in a tap's or a GGUF tensor's name, or None if it has none."""
    block = _BLOCK.match(tap)
    return int(block[1]) if block else None


def role_of(tap: str) -> str:
    return tap.split(".", 3)[2 if _BLOCK.match(tap) else 0]


def expert_of(weight: str) -> int | None:
    parts = weight.split(".")
    return int(parts[3]) if len(parts) > 3 and parts[3].isdigit() else None


def tap_of(weight: str) -> str:
    return tap_name(layer_of(weight), role_of(weight))
