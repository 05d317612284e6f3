"""Chooses the few metrics of each check by which experiments are compared."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

_FIGURES = {
    "verify": (
        *("file.mean_kl", "file.max_cosine_distance", "engine.mean_kl", "engine.max_cosine_distance"),
        *("engine.worst_share_of_limit", "file.max_weight_error", "file.perplexity"),
    ),
    "parity": ("parity.max_tap_error", "parity.mean_kl"),
    "convert": ("bytes",),
    "quantize": ("kl", "cosine_distance", "preset_kl", "preset_cosine_distance", "bytes"),
    "quality": ("max_kl", "source_perplexity"),
    "repair": ("changes", "file.mean_kl"),
    "ablate": ("greedy.*", "max_logit_diff_change", "max_cosine_distance", "max_kl", "logit_diff", "*.mean_*"),
    "calibrate": ("effect", "kl", "random_effect", "layer"),
    "conform": ("fail", "pass", "inconclusive", "unsupported"),
    "planted_faults": ("named_rate", "false_alarms"),
    "census": ("pairs", "agrees", "differs", "inconclusive"),
}
"""Patterns of metric keys, the most telling first."""
_OTHER_FIGURES = ("max_tap_error", "claims_broken", "*share_of_limit", "tokens", "steered.tokens", "files")


def figures_of(check: str, metrics: Mapping[str, float | None]) -> dict[str, float | None]:
    """Returns the check's figures, with the main one first."""
    patterns = _FIGURES.get(check, _OTHER_FIGURES)
    return {key: value for pattern in patterns for key, value in metrics.items() if fnmatchcase(key, pattern)}
