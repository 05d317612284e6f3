"""The settings of Llama and its close kin."""

from dataclasses import dataclass, replace

from logitproof.families.family import Hyperparameters
from logitproof.graph.operators import Activate, ClampedGlu, Function, RmsNorm, Scores
from logitproof.graph.rope import Rope
from logitproof.layers.attention import grouped_heads
from logitproof.layers.ffn import Experts
from logitproof.layers.recurrent import Recurrent


@dataclass(frozen=True, kw_only=True)
class Decoder(Hyperparameters):
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    rope: Rope
    attention_scale: float
    causal: bool = True
    window: int | None = None
    local_layers: frozenset[int] = frozenset()
    """The blocks that have the window."""
    local_rope: Rope | None = None
    score_cap: float | None = None
    logit_cap: float | None = None
    activation: Function = "silu"
    clamp: ClampedGlu | None = None
    """It takes the place of the plain activation."""
    experts: Experts | None = None
    head_norms: bool = False
    unrotated_layers: frozenset[int] = frozenset()
    rope_sections: tuple[int, ...] = ()
    """How many pairs follow each of an image's axes. In a text, all axes have the token's position."""
    score_growth: float = 0.0
    score_growth_period: int = 1
    recurrent: Recurrent | None = None
    recurrent_layers: frozenset[int] = frozenset()
    """The blocks that have the recurrent layer in place of attention."""
    embed_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0

    @property
    def norm(self) -> RmsNorm:
        return RmsNorm(epsilon=self.norm_epsilon)

    @property
    def activate(self) -> Activate:
        return self.clamp or Activate(function=self.activation)

    def flags(self, layers: frozenset[int]) -> list[bool]:
        """One for each stored block."""
        return [layer in layers for layer in range(self.layers + self.prediction_layers)]

    def scores_in(self, layer: int) -> Scores:
        return Scores(
            head_size=self.head_size,
            head_map=grouped_heads(self.heads, self.kv_heads),
            scale=self.attention_scale,
            cap=self.score_cap,
            causal=self.causal,
            window=self.window if layer in self.local_layers else None,
            growth=self.score_growth,
            growth_period=self.score_growth_period,
        )

    def rope_in(self, layer: int) -> Rope:
        rope = (self.local_rope if layer in self.local_layers else None) or self.rope
        return replace(rope, applied=False) if layer in self.unrotated_layers else rope

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer >= self.experts.dense_layers else None


def local_layers(layers: int, period: int) -> frozenset[int]:
    """Each `period`th block sees all keys. With a period of 0, none does."""
    return frozenset(layer for layer in range(layers) if not period or (layer + 1) % period)
