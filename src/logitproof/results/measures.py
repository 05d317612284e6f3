"""What a sweep's components are ranked by: the change of an answer's lead, a pooled vector's cosine distance, or KL."""

from collections.abc import Collection

SIGNED_MEASURE = "logit_diff_change"
MEASURE_NAMES = {SIGNED_MEASURE: "change of logit difference", "cosine_distance": "cosine distance", "kl": "KL"}


def measure_of(keys: Collection[str]) -> str:
    """Picks the measure that ranks from the keys of a component's row. The most specific one is what was asked for."""
    return next(measure for measure in MEASURE_NAMES if measure in keys)
