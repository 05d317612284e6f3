"""What a sweep's components are ranked by: the KL of the logits, or the cosine distance of a pooled vector."""

from collections.abc import Collection

MEASURE_NAMES = {"cosine_distance": "cosine distance", "kl": "KL"}


def measure_of(keys: Collection[str]) -> str:
    """Takes a component's row. A decoder that pools has both measures, and its vector is what it is used for."""
    return "cosine_distance" if "cosine_distance" in keys else "kl"
