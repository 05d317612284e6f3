"""Finds the keys of a file that would make the engine agree with transformers, by trying them on the engine."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import gguf
import numpy as np

from logitproof.engines.any_family.network import LazyNetwork
from logitproof.engines.engine import ValueEngine
from logitproof.engines.feeds import PLAIN
from logitproof.errors import EngineError
from logitproof.families.gguf_keys import cause_of
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.verify.by_value.declared import Keys, differing_settings
from logitproof.verify.by_value.failure import Failure, judged_stages
from logitproof.verify.by_value.guess import Guess
from logitproof.verify.by_value.judge import ValueJudge
from logitproof.verify.by_value.setting_guesses import cause_of_setting, config_settings

_GROUPS = (gguf.Keys.LLM, gguf.Keys.Attention, gguf.Keys.Rope)
_KNOWN = [x.removeprefix("{arch}.") for each in _GROUPS for x in vars(each).values() if str(x).startswith("{arch}.")]
"""The keys that a file may lack, and that llama.cpp may read for its architecture."""
_ALIKE = (
    {"tensor_scaled", "attention_scale", "rope_scaling", "router", "softcap"},
    {"rope_base", "rope_scaling", "rotary_dim"},
)
"""The causes within each group can have the same effect."""
_NEUTRAL = {"sliding_window": 0, "softcap": 0, "attention_scale": 0, "tensor_scaled": 1, "rope_scaling": 1, "router": 1}
"""For each cause, the value with which its keys change nothing."""
_WHOLE_NUMBERS = ("sliding_window", "rotary_dim", "router", "gqa_mapping")


def mending_keys(engine: ValueEngine, failure: Failure, stated: Mapping[str, Any], guesses: Sequence[Guess]) -> Keys:
    """Returns the keys without the architecture's name, or none. `guesses` reproduce the failure, if any do."""
    network, tried = failure.judge.reference.network, list[Keys]()
    most = threshold("pairing.most_keys_if_large" if network.is_large else "pairing.most_keys")
    results = []
    with suppress(EngineError):
        results.append(_result(engine, failure))
    for keys in _candidates(failure, stated, guesses):
        if keys in tried or all(stated.get(key) == x for key, x in keys.items()) or len(tried) >= most:
            continue
        tried.append(keys)
        whole = {f"{engine.model.header.architecture}.{key}": x for key, x in keys.items()}
        # An engine may refuse a key or crash on it. Most keys change nothing, which a run with no taps shows.
        with suppress(EngineError), engine.with_keys(whole) as changed:
            result = _result(changed, failure)
            if not any(np.array_equal(result, each) for each in results) and _mends(changed, failure):
                return keys
            results[1:] = [result]
    return {}


def _result(engine: ValueEngine, failure: Failure) -> Array:
    with closing(engine.show_values(failure.judge.reference.token_ids, PLAIN, ())) as shown:
        return shown.values[failure.judge.reference.readout.tap]


def _candidates(failure: Failure, stated: Mapping[str, Any], guesses: Sequence[Guess]) -> Iterator[Keys]:
    network, causes = failure.judge.reference.network, {each.cause for each in guesses}
    declared = [each.keys for each in differing_settings(stated, network.config, {}) if each.keys]
    yield from (keys for keys in declared if not causes or causes & set(map(cause_of, keys)))
    yield {key: value for keys in declared for key, value in keys.items()}
    scalars = {key: value for key, value in stated.items() if type(value) in (bool, int, float)}
    for guess in (each for each in guesses if type(each.source_value) in (bool, int, float)):
        yield from _for_guess(guess, scalars)
    likely = causes.union(*(each for each in _ALIKE if each & causes))
    for key, value in scalars.items():
        if cause_of(key) in likely or not causes:
            yield from ({key: each} for each in _other_values(key, value, network))
    for key in (each for each in _KNOWN if each not in stated and cause_of(each) in causes):
        yield from ({key: each} for each in network.rotated_sizes if key == "rope.dimension_count")
        yield from ({key: each} for each in (2, 1) if key.endswith("_func"))


def _other_values(key: str, value: bool | int | float, network: LazyNetwork) -> list[Any]:
    """Returns the config's numbers of the same kind, and those that turn the feature off.

    It leaves out numbers that no converter writes, because llama.cpp can hang on one.
    """
    if (cause := cause_of(key)) in ("metadata", "gqa_mapping"):
        return []
    if isinstance(value, bool):
        return [not value]
    if cause == "rotary_dim":
        return network.rotated_sizes
    if key.endswith("_func"):
        # llama.cpp numbers its gating functions from 1.
        return [1, 2, 3]
    settings = config_settings(network.config).items()
    in_config = [
        x for path, x in settings if cause_of_setting(path) == cause and type(x) in (int, type(value)) and x > 0
    ]
    if cause in _NEUTRAL and (isinstance(value, float) or cause == "sliding_window"):
        in_config.append(_NEUTRAL[cause])
    return list(map(type(value), in_config))


def _for_guess(guess: Guess, stated: Mapping[str, Any]) -> Iterator[Keys]:
    found, wanted = guess.value, guess.source_value
    for key, value in stated.items():
        if type(value) is float and type(found) is float and math.isclose(value, found, rel_tol=0.01):
            yield {key: float(wanted)}
    for key in (each for each in dict.fromkeys([*stated, *_KNOWN]) if cause_of(each) == guess.cause):
        kind = type(stated.get(key, wanted if guess.cause in _WHOLE_NUMBERS else 0.0))
        if guess.cause == "rotary_dim" and kind is int and wanted not in range(2, 2**12, 2):
            continue
        if kind is type(wanted) or (kind is float and not isinstance(wanted, bool)):
            yield {key: kind(wanted)}
        # A key may hold a multiple of the config's number, or of its inverse.
        if type(stated.get(key)) is float and type(found) is float and wanted:
            yield from ({key: float(f"{stated[key] * x:.6g}")} for x in (wanted / found, found / wanted))


def _mends(engine: ValueEngine, failure: Failure) -> bool:
    pairs, last = failure.pairs, failure.stages[-1]
    names = {each.name for each in pairs.values() if each.stage <= last.stage + 1}
    shown = engine.show_values(failure.judge.reference.token_ids, PLAIN, names)
    whole = replace(failure.judge.reference, output_rows=shown.output_rows)
    with closing(shown), closing(judged_stages(ValueJudge(whole, shown, ""), pairs)) as stages:
        name = pairs[failure.site].name
        if name in shown.values and np.array_equal(shown.values[name], last.values[name]):
            return False
        is_mended = False
        for stage, failures in stages:
            if any(each.site == failure.site or not failure.failed_too(each.site) for each in failures):
                return False
            # With another key the engine may no longer have that value. Its next stage then decides.
            is_mended |= failure.site in stage.comparisons or (stage.stage > last.stage and bool(stage.comparisons))
            if is_mended:
                break
    return is_mended
