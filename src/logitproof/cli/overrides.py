"""Prepares what a user typed for Hydra, which would read a path as grammar and suggests nothing for a slip."""

import os
import re
import sys
from collections.abc import Sequence
from typing import Any, get_args

import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString

from logitproof.cli.composition import AnyCheck
from logitproof.engines.registry import BackendSettings
from logitproof.errors import InputError, suggestion
from logitproof.evidence.resolve import read_profile
from logitproof.evidence.settings import Settings
from logitproof.formats.conf import conf_files, read_conf, require_conf
from logitproof.formats.options import PathOption, options_of
from logitproof.locations import CONF, user_path
from logitproof.model.profile import ModelSettings
from logitproof.report.printable import printable

_GROUPS = ("model", "backend", "check")
_KINDS = {"check.": get_args(AnyCheck), "backend.": get_args(get_args(BackendSettings)[0])}
_PATH_KEYS = {"model.path", "model.source", "receipt"} | {
    key
    for prefix, kinds in _KINDS.items()
    for kind in kinds
    for key, option in options_of(kind, prefix).items()
    if isinstance(option, PathOption) and not option.repeated
}


def literal(value: Any) -> Any:
    """Escapes each `${`, so that OmegaConf interpolates nothing."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def with_quoted_path(word: str, is_grid: bool) -> str:
    """Quotes as much of an override's path as exists. The rest may still be a sweep or an interpolation."""
    key, _, value = word.partition("=")
    if key.lstrip("+") not in _PATH_KEYS or value in ("", "null") or value[0] in "'\"":
        return word
    ends = [len(value), *(slash.start() for slash in reversed(list(re.finditer(f"/|{re.escape(os.sep)}", value))))]
    known = next((end for end in ends if os.path.exists(user_path(value[:end]))), 0)  # noqa: PTH110
    if is_grid and "," in value[known:]:
        return word
    return f"{key}={QuotedString(literal(value[:known]) + value[known:], Quote.single).with_quotes()}"


def require_known_names(arguments: Sequence[str]) -> None:
    chosen = _chosen(arguments)
    known = {*Settings.model_fields, *(f"model.{key}" for key in ModelSettings.model_fields)}
    for group, names in chosen.items():
        for name in names:
            require_conf(group, name)
            values = read_conf(group, name) if group != "model" else {}
            # A check that also chooses its model keeps its own settings under `check`.
            known |= {f"{group}.{key}" for key in values.get(group, values)}
    for word in arguments:
        key = re.match(r"(?!hydra[./])(\w+(\.\w+)?)[\w.]*=", word)
        if key and key[1] not in known:
            raise InputError(f"unknown setting {key[1]!r}; {suggestion(key[1], known)}")


def offer_profiles(arguments: Sequence[str]) -> None:
    """Hands Hydra the workspace's profiles, so that they are read as the plain commands read them."""
    named = _chosen(arguments)["model"]
    for name, path in conf_files("model").items():
        try:
            if not path.is_relative_to(CONF):
                values = read_profile(name).model_dump(exclude_none=True)
                ConfigStore.instance().store(f"{name}.yaml", literal(values), group="model")
        except InputError as error:
            if name in named:
                raise
            print(f"warning: {printable(str(error))}", file=sys.stderr)


def _chosen(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Returns the names chosen in each group. Anything but a plain list, such as glob(*), is left to Hydra."""
    defaults = yaml.safe_load((CONF / "config.yaml").read_bytes())["defaults"]
    chosen = {group: [each[group]] for each in defaults for group in _GROUPS if group in each}
    for group, _, value in (word.partition("=") for word in arguments):
        if group in _GROUPS and re.fullmatch(r"[\w., -]+", value):
            chosen[group] = [name.strip() for name in value.split(",")]
        elif group in _GROUPS:
            chosen[group] = [] if group == "model" else list(conf_files(group))
    return chosen
