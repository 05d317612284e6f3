"""Turns a pair that disagrees into findings: where the two programs part, why, and which side can mend it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from logitproof.engines.engine import ValueEngine
from logitproof.families.gguf_keys import ROTATED, ArchitectureKeys, cause_of
from logitproof.results.causes import key_remedy
from logitproof.results.findings import Blame, FileFault, finding
from logitproof.verify.by_value.declared import Keys, differing_settings
from logitproof.verify.by_value.failure import Failure
from logitproof.verify.by_value.guess import Guess
from logitproof.verify.by_value.keys import mending_keys
from logitproof.verify.by_value.search import GoodGuess, tensors_used
from logitproof.verify.file.parent_keys import both_values
from logitproof.verify.file.weights.learned import LearnedMap
from logitproof.verify.judges.gain import GAIN

_USUAL_EPSILON = 1.1e-5
_ONE_EPSILON = "The engine should give each norm its own epsilon. The model can be used meanwhile."
_KEEP_TENSORS = "Convert again with a converter that keeps those tensors."
_NO_FILE = "No key or tensor of the file that was tried mends it."
_ENGINE_MUST = "The engine must compute this step as transformers does. Until then, use another engine for this model."
_COMPARE = (
    "Compare the engine's code for that step with that of transformers. If the file is old, first convert it again."
)


def stated_keys(engine: ValueEngine) -> Mapping[str, Any]:
    return ArchitectureKeys(engine.model.gguf).stated if engine.model.gguf else {}


def faults_of(
    engine: ValueEngine, failure: Failure, found: GoodGuess | None, learned: LearnedMap
) -> Iterator[FileFault]:
    """The file is blamed if a key or a tensor of it would mend the failure, and otherwise the engine."""
    guesses, stated, place = found.guesses if found else (), stated_keys(engine), where(engine, failure)
    proof = f"Given that, transformers reproduces the value to {found.comparison.relative_error:.1g}." if found else ""
    is_settled = bool(guesses) and all(each.is_files_own or each.is_harmless for each in guesses)
    if engine.takes_keys and not is_settled and (keys := mending_keys(engine, failure, stated, guesses)):
        yield from _of_keys(engine, failure, keys, guesses, f"{place} With the key changed, they agree.")
        return
    for guess in guesses:
        yield _of_guess(engine, failure, guess, f"{place} {guess.statement} {proof}")
    if guesses:
        return
    lost = [name for name in tensors_used(failure)[1] if name in learned.only_in_source]
    if lost and not any(math.prod(engine.model.header.tensors[x].shape[:-1]) > 1 for x in learned.only_in_file):
        detail = f"{place} transformers computes it with {' and '.join(lost[:2])}, and the file has nothing for that."
        yield _fault(failure, "file", "tensor_missing", detail, _KEEP_TENSORS)
    elif not np.isfinite(failure.stages[-1].values[failure.pairs[failure.site].name]).all():
        yield _fault(failure, "engine", "nonfinite", f"{place} The engine's value is not finite.")
    elif failure.comparison.profile == GAIN:
        factor = 1 + (failure.comparison.gain or 0)
        yield _fault(failure, "engine", "tensor_scaled", f"{place} The engine's value is {factor:.3f} times as large.")
    else:
        yield _fault(failure, "engine", "unknown", f"{place} The two programs disagree. {_NO_FILE}", _COMPARE)


def where(engine: ValueEngine, failure: Failure) -> str:
    """Names the last value that agrees and the first that does not, as transformers and the engine call them."""
    network, comparison = failure.judge.reference.network, failure.comparison

    def both(site: str) -> str:
        return f"{network.site_in_words(site)} ({engine.name}: {failure.pairs[site].name!r})"

    start = f"the last shared value is {both(failure.last_pair)}" if failure.last_pair else "no earlier value is shared"
    if failure.first_unpaired != failure.site:
        start += f", and the engine has no value like {network.site_in_words(failure.first_unpaired)}"
    size = f"{comparison.relative_error:.2g} of its length"
    return f"On {comparison.prompt!r}, {start}. From there, {both(failure.site)} differs by {size}."


def _of_keys(
    engine: ValueEngine, failure: Failure, keys: Keys, guesses: tuple[Guess, ...], detail: str
) -> Iterator[FileFault]:
    stated, architecture = stated_keys(engine), engine.model.header.architecture
    for cause in dict.fromkeys(map(cause_of, keys)):
        own = {key: value for key, value in keys.items() if cause_of(key) == cause and stated.get(key) != value}
        values = " ".join(both_values(key, value, stated.get(key)) for key, value in own.items())
        whole: dict[str, object] = {f"{architecture}.{key}": value for key, value in own.items()}
        named = guesses[0].cause if cause == "metadata" and guesses else cause
        if own:
            yield replace(_fault(failure, "file", named, f"{values} {detail}", key_remedy(whole)), keys=whole)


def _of_guess(engine: ValueEngine, failure: Failure, guess: Guess, detail: str) -> FileFault:
    if guess.is_harmless:
        return replace(_fault(failure, "engine", guess.cause, detail), warning=True)
    if guess.mended and (guess.is_files_own or engine.is_llamacpp):
        mended = guess.mended(guess.value)
        return replace(_fault(failure, "file", guess.cause, detail), mended=mended, tensors=tuple(mended))
    network, file = failure.judge.reference.network, engine.model.gguf
    config, rotated = network.config, stated_keys(engine).get(ROTATED)
    if (
        guess.cause in ("rotary_dim", "rope_base")
        and rotated
        and network.rotated_sizes
        and rotated not in network.rotated_sizes
    ):
        # The key alone does not mend it where the converter has also permuted Q and K for that size.
        detail = f"{both_values(ROTATED, network.rotated_sizes[0], rotated)} {detail}"
        return _fault(
            failure, "file", "rotary_dim", detail, "Convert again, with a converter that knows how much rotates."
        )
    for each in differing_settings(stated_keys(engine), config, file.tensors) if file else ():
        # Where keys could not be tried on the engine, one that visibly differs is taken for the reason.
        if each.cause == guess.cause and not (each.keys and engine.takes_keys):
            whole: dict[str, object] = {f"{engine.model.header.architecture}.{key}": x for key, x in each.keys.items()}
            return replace(
                _fault(failure, "file", each.cause, f"{each.detail} {detail}", key_remedy(whole)), keys=whole
            )
    if guess.cause == "norm_epsilon" and engine.is_llamacpp and max(guess.value, guess.source_value) <= _USUAL_EPSILON:
        # llama.cpp has one epsilon for all of a model's norms, which does no harm while both are this small.
        return replace(_fault(failure, "engine", guess.cause, f"{detail} {_NO_FILE}", _ONE_EPSILON), warning=True)
    if engine.takes_keys:
        return _fault(failure, "engine", guess.cause, f"{detail} {_NO_FILE}", _ENGINE_MUST)
    return _fault(failure, "engine", guess.cause, detail)


def _fault(failure: Failure, blame: Blame, cause: str, detail: str, remedy: str = "") -> FileFault:
    return FileFault(finding(blame, cause, detail, failure.place, failure.comparison.position, remedy))
