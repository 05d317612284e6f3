"""Chooses the few hundred tokens on which a large model's KL is measured. No verdict depends on that figure."""

from collections.abc import Mapping

from logitproof.formats.thresholds import threshold
from logitproof.graph.graph import Graph
from logitproof.graph.rope import Rope


def kl_openings(graph: Graph, lengths: Mapping[str, int]) -> dict[str, int]:
    """Takes each prompt's length, and returns how many of its first tokens to run. Later prompts may be left out."""
    affordable = threshold("file.kl_multiplications") / max(graph.multiplications(graph.steps), 1)
    room = int(max(affordable, threshold("file.least_kl_tokens")))
    longest = max(lengths.values(), default=0)
    # The short prompts stay whole, and the others share what is left.
    fitting = (most for most in range(longest, 0, -1) if sum(min(each, most) for each in lengths.values()) <= room)
    most, chosen = max(next(fitting, 0), int(threshold("file.least_kl_opening"))), {}
    for prompt, length in lengths.items():
        if room > 0:
            chosen[prompt] = most if length > most and _can_cut(graph, length, most) else length
            room -= chosen[prompt]
    return chosen


def _can_cut(graph: Graph, length: int, opening: int) -> bool:
    """Says whether a prompt's opening alone gives the outputs that it gives within the whole prompt."""
    has_same_angles = all(op.factors_for(length) == op.factors_for(opening) for op in graph.ops(Rope).values())
    return graph.is_causal and "pooled" not in graph and has_same_angles
