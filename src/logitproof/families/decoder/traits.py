"""What tells one of Llama's close kin from another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from logitproof.families.family import Places


@dataclass(frozen=True, kw_only=True)
class Traits:
    block: Places
    """Its roles decide whether there are Q and K norms, norms before and after each sublayer, sinks and experts."""
    defaults: Mapping[str, Any]
    """The keys of `config.json` that transformers reads for this family besides the sizes, and its defaults."""
    own_keys: tuple[str, ...] = ()
    """Those that the family reads in its own way."""
    inert_keys: tuple[str, ...] = ()
    """Keys that published checkpoints carry and that transformers does not read."""
    variant_keys: tuple[str, ...] = ()
    """Keys that transformers reads and the reference does not."""
    always_biased: frozenset[str] = frozenset()
    adjacent_rope: bool = False
    """Whether GGUF stores Q and K for rotating neighbours, where the source rotates the two halves."""
    norm_offset: float = 0.0
    """What the source adds to a stored norm weight. GGUF stores the sum."""
    norms_span_heads: bool = False
    """Whether the Q and K norms take all heads as one row."""
    scales_embedding: bool = False
    local_period: int = 0
    """Each block whose number is a multiple of this, counting from 1, has no window."""
    scales_local_rope: bool = True
    """Whether llama.cpp applies the RoPE scaling in the blocks with a window too."""
    llamacpp_keys: frozenset[str] = frozenset()
    """The GGUF keys that llama.cpp reads for this architecture, of those that it does not read for all."""
    gguf_defaults: Mapping[str, float] = field(default_factory=dict)
    """What llama.cpp assumes for this architecture's absent keys."""
    scaled_by_width_at: int | None = None
    """With this many blocks, llama.cpp takes the attention scale from width / heads."""

    @property
    def has_experts(self) -> bool:
        return "router" in self.block

    @property
    def has_head_norms(self) -> bool:
        return "q_norm" in self.block
