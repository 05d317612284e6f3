"""Looks for the guess with which transformers reproduces an engine's wrong value."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from logitproof.engines.any_family.pairing import Pair, Restarts
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.results.comparison import Comparison
from logitproof.verify.by_value.code_guesses import code_guesses
from logitproof.verify.by_value.failure import Failure
from logitproof.verify.by_value.guess import Guess, with_guesses
from logitproof.verify.by_value.setting_guesses import setting_guesses
from logitproof.verify.by_value.tensor_guesses import TensorGuesses
from logitproof.verify.diagnosis.fitting import MistakeFit
from logitproof.verify.tolerances import span_profile

Guesses = tuple[Guess, ...]

_TRIFLE = 0.02
"""A guess that changes the error by less than this share of it cannot be the cause."""
_REFUSED = 1e6
"""The error that is counted for a guess which transformers cannot run."""


@dataclass(frozen=True)
class GoodGuess:
    guesses: Guesses
    comparison: Comparison
    """The wrong site, judged with the guesses."""
    is_repeated: bool = False
    """The same guesses have explained an earlier failure."""


def reproduce(
    failure: Failure, tensors: TensorGuesses, stated: Mapping[str, Any], earlier: Sequence[Guesses] = ()
) -> GoodGuess | None:
    """Tries what explained `earlier` failures first. `stated` are the file's keys."""
    # A reranker's one score would fit some guess by chance.
    if math.prod(failure.comparison.difference.shape) < threshold("pairing.least_numbers_to_explain"):
        return None
    target = _Target(failure)
    if found := next(filter(None, map(target.confirmed, earlier)), None):
        return replace(found, is_repeated=True)
    guesses = list(_guesses(failure, tensors, stated))
    best, misfit = Guesses(), target.misfit(())
    for _ in range(int(threshold("pairing.most_guesses_together"))):
        tried = []
        for guess in filter(lambda each: target.has_effect(best, each), guesses):
            if _is_trifling((fit := target.fitted(best, guess))[0][-1]):
                continue
            tried.append(fit)
            is_clear = tried[-1][1] < threshold("pairing.surely_explained") * misfit
            if is_clear and (found := target.confirmed(tried[-1][0])):
                return found
        tried = [each for each in tried if each[1] < threshold("diagnosis.worth_adding_to") * misfit]
        if not tried:
            break
        # Of the guesses that fit about equally well, the likelier one comes first.
        least = min(left for _, left in tried)
        best, misfit = next(each for each in tried if each[1] <= threshold("diagnosis.needless_fault") * least)
        if misfit < threshold("diagnosis.most_left") * target.misfit(()) and (found := target.confirmed(best)):
            return found
    return None


def _is_trifling(guess: Guess) -> bool:
    """Says whether it is a factor so near to 1 that it only imitates another cause, such as a norm's epsilon."""
    is_factor = guess.cause == "tensor_scaled" and bool(guess.guesses)
    return is_factor and abs(guess.value / guess.source_value - 1) < span_profile().gain_limit


def _guesses(failure: Failure, tensors: TensorGuesses, stated: Mapping[str, Any]) -> Iterator[Guess]:
    network = failure.judge.reference.network
    before, within = tensors_used(failure)
    yield from tensors.undone([*before, *within])
    yield from tensors.reworked([name for name in within if name in tensors.learned.only_in_source])
    yield from setting_guesses(network.config, stated)
    for guess in code_guesses(network, failure.stages[-1].stage, failure.comparison.position or 0):
        if guess.cause == "rope_pairing":
            guess = replace(guess, mended=lambda x: {} if x is None else tensors.for_other_pairing(neighbours=x))
        yield guess
    yield from tensors.reworked([name for name in within if name not in tensors.learned.only_in_source])


def tensors_used(failure: Failure) -> tuple[list[str], list[str]]:
    """Returns the checkpoint's tensors that the span's stages use before its start, and those within it."""
    reference, used = failure.judge.reference, dict[str, list[str]]()
    network, read = reference.network, dict[str, None]()
    state = failure.stages[0].before.clean
    for stage in failure.stages:
        restarts = Restarts(failure.pairs, stage.values, failure.judge.shown)

        def visit(site: str, value: Array, restarts: Restarts = restarts) -> None:
            read.update(network.reads)
            used[site] = list(read)
            restarts(site, value)

        state = reference.run(stage.stage, state, visit)
    before = used[failure.last_pair] if failure.last_pair else []
    parts = before, used[failure.site][len(before) :]
    first, second = ([source for name in part for source in network.parameters[name].sources] for part in parts)
    return first, second


class _Target(MistakeFit[Guess]):
    def __init__(self, failure: Failure) -> None:
        self._failure, self._residuals = failure, dict[Any, Array]()
        visit = failure.rerun(failure.judge.reference, failure.pairs)
        self._shape = visit.theirs[failure.site].shape
        self._counted = failure.judge.rows(failure.site, self._shape[0]) >= (failure.comparison.position or 0)
        lengths = np.maximum(*(np.linalg.norm(x[failure.site], axis=1) for x in (visit.ours, visit.theirs)))
        self._scale = np.maximum(lengths, np.finfo(np.float32).tiny)[:, None]

    def has_effect(self, base: Guesses, guess: Guess) -> bool:
        if any(each.edit is guess.edit for each in base):
            return False
        tried = replace(guess, value=guess.guesses[-1]) if guess.guesses else guess
        before, residual = self._residual(base), self._residual((*base, tried))
        return residual.min() < _REFUSED and bool(np.linalg.norm(residual - before) > _TRIFLE * np.linalg.norm(before))

    def confirmed(self, guesses: Guesses) -> GoodGuess | None:
        for each in dict.fromkeys([self.rounded(guesses), guesses]):
            if self._residual(each).min() < _REFUSED:
                reference = with_guesses(self._failure.judge.reference, each)
                if (comparison := self._failure.judged(reference, self._pairs(each))) and comparison.within_limit:
                    return GoodGuess(each, comparison)
        return None

    def _pairs(self, guesses: Guesses) -> Mapping[str, Pair]:
        """A pair with reordered columns would undo a guess about the order of a tensor's rows."""
        pairs, site = self._failure.pairs, self._failure.site
        if not any(each.is_files_own for each in guesses):
            return pairs
        return {key: pair for key, pair in pairs.items() if pair.order is None or key == site}

    def _residual(self, faults: Guesses) -> Array:
        if (key := tuple((each.edit, repr(each.value)) for each in faults)) not in self._residuals:
            failure = self._failure
            try:
                visit = failure.rerun(with_guesses(failure.judge.reference, faults), self._pairs(faults))
                error = visit.ours[failure.site] - visit.theirs[failure.site]
                gap = np.nan_to_num(error / self._scale, nan=1, posinf=1, neginf=1)
            except Exception:  # transformers may fail in any way on a config that it was not written for.
                gap = np.full(self._shape, _REFUSED)
            kept = list(self._residuals.items())
            self._residuals = dict([*kept[:1], *kept[1:][-8:], (key, gap[self._counted])])
        return self._residuals[key]
