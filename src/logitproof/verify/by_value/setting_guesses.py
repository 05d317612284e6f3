"""Guesses that the engine has another value for one of the config's settings."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from logitproof.families.gguf_keys import cause_of
from logitproof.verify.by_value.guess import Guess, NetworkEdit, SettingPath

_NO_EFFECT = re.compile(r"drop|init|loss|coef|jitter|^_|^use_cache|^output_|^return_|^tie_|bias$")
_ACTIVATIONS = ("silu", "gelu_pytorch_tanh", "gelu", "relu", "relu2", "quick_gelu", "sigmoid")
_ROUTERS = ("softmax", "sigmoid")
_FACTORS = (0.01, 0.1, 0.5, 2, 10, 100)


def config_settings(config: Any) -> dict[SettingPath, Any]:
    """Returns each setting of the text model that could change what it computes."""

    def leaves(path: SettingPath, values: Mapping[str, Any]) -> Iterator[tuple[SettingPath, Any]]:
        for key, value in values.items():
            if isinstance(key, str) and not _NO_EFFECT.search(key):
                yield from leaves((*path, key), value) if isinstance(value, dict) else [((*path, key), value)]

    return dict(leaves((), vars(config.get_text_config())))


def cause_of_setting(path: SettingPath) -> str:
    cause = cause_of(path[-1])
    return "rope_scaling" if path[0].startswith("rope") and cause not in ("rope_base", "rotary_dim") else cause


def has_other_gelu(config: Any, nodes: Iterable[str]) -> bool:
    """Says whether the config has the erf form of GELU, and ggml's nodes only the tanh form. Its table hides that."""
    operations = {each for name in nodes for each in re.findall(r"\bGEG?LU\w*", name)}
    return "gelu" in config_settings(config).values() and bool(operations) and operations <= {"GELU", "GEGLU"}


def setting_guesses(config: Any, stated: Mapping[str, Any]) -> Iterator[Guess]:
    """`stated` are the file's keys, whose values are tried first."""
    settings = config_settings(config)
    for path, value in settings.items():
        yield from _of_setting(path, value, stated)
    for path in (path for path, x in settings.items() if path[-1] == "rope_type" and x in ("yarn", "longrope")):
        for absent in ((*path[:-1], key) for key in ("truncate", "attention_factor")):
            if settings.get(absent) is None:
                yield _absent_rope_setting(absent)


def _of_setting(path: SettingPath, value: Any, stated: Mapping[str, Any]) -> Iterator[Guess]:
    cause, claim = (
        cause_of_setting(path),
        f"It computes as if {'.'.join(path)} were {{}}, and the source has {value!r}.",
    )
    in_file = [x for key, x in stated.items() if cause_of(key) == cause and type(x) in (int, float) and x > 0]
    guess = Guess(cause, claim, lambda other: NetworkEdit({path: other}), source_value=value)
    if path[-1] == "rope_type":
        yield _linear_scaling(path) if value == "default" else replace(guess, value="default")
    elif path[-1] == "rope_theta" or (type(value) is float and value > 0 and cause != "rotary_dim"):
        starts = (*in_file, 1e4 if cause == "rope_base" else 1, *(value * each for each in _FACTORS))
        yield replace(guess, value=float(value), guesses=tuple(map(float, starts)))
        if cause == "softcap":
            yield guess
    elif value is None and cause == "softcap":
        yield replace(guess, value=30.0, guesses=(*map(float, in_file), 30.0))
    else:
        for other in _other_values(value, cause, in_file):
            # llama.cpp has only the tanh form of GELU for most families, and that is within 5e-4 of the exact one.
            yield replace(guess, value=other, is_harmless=(value, other) == ("gelu", "gelu_pytorch_tanh"))


def _other_values(value: Any, cause: str, in_file: list[Any]) -> list[Any]:
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, str):
        kinds = (
            _ACTIVATIONS if value in _ACTIVATIONS or cause == "activation" else _ROUTERS if value in _ROUTERS else ()
        )
        return [each for each in kinds if each != value]
    if cause == "rotary_dim" and isinstance(value, float):
        return [each for each in (1.0, 0.75, 0.5, 0.25) if each != value]
    if type(value) is int and cause != "metadata":
        return [each for each in dict.fromkeys([*in_file, value - 1, value + 1, 1]) if each > 0 and each != value]
    if isinstance(value, list) and value and all(type(each) is float for each in value):
        return [[0.0] * len(value), [1.0] * len(value)]
    if isinstance(value, list) and len(by_text := {str(each): each for each in value}) == 2:
        return [[each] * len(value) for each in by_text.values()]
    return []


def _linear_scaling(path: SettingPath) -> Guess:
    claim = "It divides RoPE's angles by {}, and the source does not scale them."

    def edit(factor: float) -> NetworkEdit:
        return NetworkEdit({path: "linear", (*path[:-1], "factor"): factor})

    return Guess("rope_scaling", claim, edit, 2.0, (2.0, 4.0, 8.0), source_value=1.0)


def _absent_rope_setting(path: SettingPath) -> Guess:
    if path[-1] == "truncate":
        return Guess("rope_scaling", "It leaves YaRN's bounds unrounded.", lambda _: NetworkEdit({path: False}))
    return Guess(
        "rope_scaling", "It multiplies RoPE's result by {}.", lambda x: NetworkEdit({path: x}), 1.0, (1.0, 1.1, 1.3)
    )
