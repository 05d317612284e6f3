"""What is known of a model whose steps we do not have."""

from dataclasses import dataclass

from logitproof.graph.graph import Extent, Part


@dataclass(frozen=True, kw_only=True)
class Outline(Extent):
    parts: tuple[Part, ...]
    """These write to the residual stream, in the order of computation."""
