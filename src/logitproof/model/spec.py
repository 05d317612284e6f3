"""Everything but the weights that decides what a model computes."""

from collections.abc import Sequence
from dataclasses import dataclass

from logitproof.model.taps import tap_name


@dataclass(frozen=True, kw_only=True)
class Spec:
    vocab_size: int
    width: int
    ffn_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    head_map: tuple[int, ...]
    """The key and value head that each query head reads."""
    context_length: int
    norm_epsilon: float
    rope_base: float
    rope_factors: tuple[float, ...]
    """What each rotary frequency is divided by."""
    causal: bool
    tied_head: bool

    def token_problem(self, token_ids: Sequence[int], start: int = 0) -> str | None:
        """Why the model cannot run these tokens, worded to follow a prompt's name."""
        if len(token_ids) == 0:
            return "has no tokens"
        if (end := start + len(token_ids)) > self.context_length:
            return f"has {end} tokens, more than the model's context of {self.context_length}"
        for token in token_ids:
            if not 0 <= token < self.vocab_size:
                return f"has token {token}, outside the vocabulary of {self.vocab_size}"
        return None

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Each weight is named after the tap it produces. A bias is that name and `.bias`."""
        query, key = self.heads * self.head_size, self.kv_heads * self.head_size
        block = {
            "attn_norm": (self.width,),
            "q": (query, self.width),
            "k": (key, self.width),
            "v": (key, self.width),
            "attn_out": (self.width, query),
            "ffn_norm": (self.width,),
            "gate": (self.ffn_width, self.width),
            "up": (self.ffn_width, self.width),
            "ffn_out": (self.width, self.ffn_width),
        }
        return {
            "embed": (self.vocab_size, self.width),
            **{tap_name(layer, role): shape for layer in range(self.layers) for role, shape in block.items()},
            "final_norm": (self.width,),
            "logits": (self.vocab_size, self.width),
        }


def grouped_heads(heads: int, kv_heads: int) -> tuple[int, ...]:
    """Neighbouring query heads share a key and value head."""
    return tuple(head * kv_heads // heads for head in range(heads))


def head_problem(heads: int, kv_heads: int, head_size: int) -> str | None:
    if heads % kv_heads:
        return f"{heads} query heads do not divide among {kv_heads} key and value heads"
    if head_size < 2 or head_size % 2:
        return f"a head of size {head_size} cannot be rotated in pairs"
    return None
