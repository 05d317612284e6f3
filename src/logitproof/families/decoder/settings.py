"""Everything but the weights that decides what a model computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from logitproof.graph.rope import Rotary
from logitproof.graph.taps import BLOCK_ROLES, CACHE_ROLES, EMBED_STAGE, STREAM, layer_of, tap_name

Activation = Literal["silu", "gelu_tanh", "gelu_erf"]
Gating = Literal["softmax", "sigmoid"]


@dataclass(frozen=True, kw_only=True)
class Extent:
    """What can be said of a model of any family."""

    vocab_size: int
    width: int
    layers: int
    context_length: int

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


@dataclass(frozen=True, kw_only=True)
class Spec(Extent):
    ffn_width: int
    """Of one expert, where there are experts."""
    heads: int
    kv_heads: int
    head_size: int
    head_map: tuple[int, ...]
    """The key and value head that each query head reads."""
    norm_epsilon: float
    rotary: Rotary
    attention_scale: float
    causal: bool
    tied_head: bool
    window: int | None = None
    """How many keys a query sees in a local block, its own included."""
    local_layers: frozenset[int] = frozenset()
    local_rotary: Rotary | None = None
    score_cap: float | None = None
    logit_cap: float | None = None
    activation: Activation = "silu"
    embed_scale: float = 1.0
    qk_norm: bool = False
    post_norms: bool = False
    experts: int = 0
    experts_used: int = 0
    gating: Gating = "softmax"
    routing_normalized: bool = True

    def rotary_at(self, layer: int) -> Rotary:
        return (self.local_rotary if layer in self.local_layers else None) or self.rotary

    def window_at(self, layer: int) -> int | None:
        return self.window if layer in self.local_layers else None

    @property
    def stages(self) -> range:
        return range(EMBED_STAGE, self.layers + 1)

    def stage_of(self, tap: str) -> int:
        layer = layer_of(tap)
        return layer if layer is not None else EMBED_STAGE if tap == "embed" else self.layers

    def tap_in(self, stage: int, role: str) -> str:
        return tap_name(stage if 0 <= stage < self.layers else None, role)

    @cached_property
    def products(self) -> dict[str, str]:
        """The roles that are a product with a weight matrix, and the role that each multiplies."""
        suffix = "proj" if self.post_norms else "out"
        return {
            **dict.fromkeys(("q", "k", "v"), "attn_norm"),
            f"attn_{suffix}": "context",
            **dict.fromkeys(("router",) * bool(self.experts) + ("gate", "up"), "ffn_norm"),
            f"ffn_{suffix}": "act",
            "logits": "final_norm",
        }

    @cached_property
    def norms(self) -> dict[str, str]:
        """The roles that are a norm, and the role that each normalizes."""
        return {
            "attn_norm": STREAM,
            **({"q_norm": "q", "k_norm": "k"} if self.qk_norm else {}),
            **({"attn_out": "attn_proj", "ffn_out": "ffn_proj"} if self.post_norms else {}),
            "ffn_norm": "resid_mid",
            "final_norm": STREAM,
        }

    @cached_property
    def inputs(self) -> dict[str, tuple[str, ...]]:
        """Every role of this model, and the roles that it is computed from."""
        inputs = {role: (source,) for role, source in (self.products | self.norms).items()}
        steps: dict[str, tuple[str, ...]] = {
            "embed": (),
            **{f"{side}_rope": (f"{side}_norm" if self.qk_norm else side,) for side in "qk"},
            "cache_k": ("k_rope",),
            "cache_v": ("v",),
            "scores": ("q_rope", "cache_k"),
            "probs": ("scores",),
            "context": ("probs", "cache_v"),
            "resid_mid": (STREAM, "attn_out"),
            "act": ("gate", "up"),
            "resid_post": ("resid_mid", "ffn_out"),
            **inputs,
        }
        if self.experts:
            steps |= {role: (*steps[role], "routing") for role in ("gate", "up", "ffn_out")} | {"routing": ("router",)}
        return steps

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        """Every tap, in the order of computation."""
        roles = [role for role in BLOCK_ROLES if role in self.inputs and (cached or role not in CACHE_ROLES)]
        blocks = (tap_name(layer, role) for layer in range(self.layers) for role in roles)
        return ("embed", *blocks, "final_norm", "logits")

    def tap_shape(self, role: str, tokens: int) -> tuple[int, ...]:
        if role in ("scores", "probs"):
            return self.heads, tokens, tokens
        widths = {
            **dict.fromkeys(("q", "q_norm", "q_rope", "context"), self.heads * self.head_size),
            **dict.fromkeys(("k", "k_norm", "k_rope", "v", *CACHE_ROLES), self.kv_heads * self.head_size),
            **dict.fromkeys(("gate", "up", "act"), self.ffn_width * (self.experts_used or 1)),
            **dict.fromkeys(("router", "routing"), self.experts),
            "logits": self.vocab_size,
        }
        return tokens, widths.get(role, self.width)

    def is_expert_role(self, role: str) -> bool:
        return bool(self.experts) and role in ("gate", "up", "ffn_out")

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Each weight is named after the tap it produces. A bias adds `.bias` to that, and an expert its number."""

        def width(role: str) -> int:
            return self.ffn_width if role in ("gate", "up", "act") else self.tap_shape(role, 1)[1]

        shapes: dict[str, tuple[int, ...]] = {
            role: (self.head_size if role in ("q_norm", "k_norm") else self.width,) for role in self.norms
        }
        shapes |= {role: (width(role), width(source)) for role, source in self.products.items()}
        roles = [role for role in BLOCK_ROLES if role in shapes]
        block = {role: shapes[role] for role in roles if not self.is_expert_role(role)}
        for expert in range(self.experts):
            block |= {f"{role}.{expert}": shapes[role] for role in roles if self.is_expert_role(role)}
        return {
            "embed": shapes["logits"],
            **{tap_name(layer, name): shape for layer in range(self.layers) for name, shape in block.items()},
            "final_norm": shapes["final_norm"],
            "logits": shapes["logits"],
        }


def grouped_heads(heads: int, kv_heads: int) -> tuple[int, ...]:
    """Neighbouring query heads share a key and value head."""
    return tuple(head * kv_heads // heads for head in range(heads))


def local_layers(layers: int, period: int) -> frozenset[int]:
    """Each `period`th block sees all keys. With a period of 0, none does."""
    return frozenset(layer for layer in range(layers) if not period or (layer + 1) % period)


def head_problem(heads: int, kv_heads: int, head_size: int, rotated: int) -> str | None:
    if heads % kv_heads:
        return f"{heads} query heads do not divide among {kv_heads} key and value heads"
    if not 2 <= rotated <= head_size or rotated % 2:
        return f"{rotated} elements of a head of size {head_size} cannot be rotated in pairs"
    return None
