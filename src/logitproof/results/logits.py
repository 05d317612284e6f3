"""What a difference in logits costs, at every position and over the whole vocabulary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from logitproof.formats.stored import Array

_COLUMNS_FOR_A_CONSTANT = 512


@dataclass(frozen=True)
class LogitDistance:
    """Each array has one value for each position."""

    logprob_error: Array
    kl: Array
    """This is KL(expected ‖ actual), in nats."""
    same_top: Array


@dataclass(frozen=True)
class Choice:
    token: int
    runner_up: int
    margin: float


def greedy(logits: Array) -> Choice:
    """Picks the top two tokens at one position. The lowest id wins a tie."""
    token = int(logits.argmax())
    runner_up = int(np.where(np.arange(len(logits)) == token, -np.inf, logits).argmax())
    return Choice(token, runner_up, float(logits[token]) - float(logits[runner_up]))


def log_probabilities(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result


@np.errstate(all="ignore")
def row_constants(expected: Array, actual: Array) -> Array:
    """Returns, as a column, what `actual` adds to each row. It is a median, so that a few wrong logits stand out."""
    columns = slice(None, None, max(1, actual.shape[1] // _COLUMNS_FOR_A_CONSTANT))
    constants = np.median(actual[:, columns] - expected[:, columns], axis=1, keepdims=True)
    return np.asarray(np.nan_to_num(constants, posinf=0, neginf=0), actual.dtype)


def at_top_tokens(logits: Array, token_ids: Array) -> Array:
    """Returns the logits of an engine's top tokens. A likelier token that it left out takes the place of its last."""
    values, others = np.take_along_axis(logits, token_ids, axis=1), logits.copy()
    np.put_along_axis(others, token_ids[:, :-1], -np.inf, axis=1)
    values[:, -1] = others.max(axis=1)
    return values


def logit_distance(expected: Array, actual: Array) -> LogitDistance:
    errors, kls, same = np.empty(len(expected)), np.empty(len(expected)), np.empty(len(expected), bool)
    with np.errstate(all="ignore"):
        for position, (expected_row, actual_row) in enumerate(zip(expected, actual, strict=True)):
            reference = log_probabilities(expected_row)
            gap = reference - log_probabilities(actual_row)
            errors[position], kls[position] = np.abs(gap).max(), (np.exp(reference) * gap).sum()
            same[position] = expected_row.argmax() == actual_row.argmax()
    errors[np.isnan(errors)] = kls[np.isnan(kls)] = np.inf
    return LogitDistance(errors, np.maximum(kls, 0), same)


@np.errstate(all="ignore")
def top_distance(expected: Array, token_ids: Array, shown: Array, *, may_be_shifted: bool = False) -> LogitDistance:
    """Compares with the top tokens' log-probabilities. All others count as one token, so the KL is a lower bound."""
    ours = np.take_along_axis(log_probabilities(expected), token_ids, axis=1)
    if may_be_shifted:
        shown = log_probabilities(shown) + np.logaddexp.reduce(ours, axis=1, keepdims=True)
    sides = ours, shown.astype(np.float64)
    floor = np.finfo(np.float32).eps
    lumped = [np.column_stack([each, np.log(np.maximum(1 - np.exp(each).sum(axis=1), floor))]) for each in sides]
    errors = np.abs(np.maximum(sides[0], -80) - np.maximum(sides[1], -80)).max(axis=1)
    return LogitDistance(errors, logit_distance(*lumped).kl, expected.argmax(axis=1) == token_ids[:, 0])


def logit_metrics(prefix: str, distances: Sequence[LogitDistance]) -> dict[str, float]:
    """Sums up the distances over all positions of all prompts."""
    if not distances:
        return {}
    return {
        f"{prefix}.max_logprob_error": float(max(distance.logprob_error.max() for distance in distances)),
        f"{prefix}.mean_kl": float(np.concatenate([distance.kl for distance in distances]).mean()),
        f"{prefix}.same_top_rate": float(np.concatenate([distance.same_top for distance in distances]).mean()),
    }


def describe_logits(metrics: Mapping[str, float], prefix: str, against: str) -> str:
    kl, error, same = (metrics[f"{prefix}.{key}"] for key in ("mean_kl", "max_logprob_error", "same_top_rate"))
    return f"mean KL {kl:.2g} against {against}, largest log-probability error {error:.2g}, same top token {same:.1%}"
