"""What tells one of Llama's close kin from another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from logitproof.families.family import Places


@dataclass(frozen=True, kw_only=True)
class Traits:
    block: Places
    """Its roles decide whether there are Q and K norms, norms after each sublayer, and experts."""
    defaults: Mapping[str, Any]
    """The keys of `config.json` that transformers reads for this family besides the sizes, and its defaults."""
    inert_keys: tuple[str, ...] = ()
    """Keys that published checkpoints carry and that transformers does not read."""
    variant_keys: tuple[str, ...] = ()
    """Keys that transformers reads and the reference does not."""
    always_biased: frozenset[str] = frozenset()
    adjacent_rope: bool = False
    """Whether GGUF stores Q and K for rotating neighbours, where the source rotates the two halves."""
    norm_offset: float = 0.0
    """What the source adds to a stored norm weight. GGUF stores the sum."""
    scales_embedding: bool = False
    local_period: int = 0
    """Each block whose number is a multiple of this, counting from 1, has no window."""
    llamacpp_keys: frozenset[str] = frozenset()
    """The GGUF keys that llama.cpp reads for this architecture, of those that it does not read for all."""
    gguf_defaults: Mapping[str, float] = field(default_factory=dict)
    """What llama.cpp assumes for this architecture's absent keys."""
    scaled_by_width_at: int | None = None
    """With this many blocks, llama.cpp takes the attention scale from width / heads."""

    @property
    def has_experts(self) -> bool:
        return "router" in self.block
