"""Composes a run's config with Hydra, for the plain commands and for `logitproof run`."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, cast

import hydra
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from logitproof.backends.registry import engine_choice
from logitproof.checks.settings import Settings
from logitproof.cli.exit_codes import BAD_INPUT, exit_code_of, gravest
from logitproof.cli.outcome import run_and_report
from logitproof.errors import InputError
from logitproof.formats.validation import validated
from logitproof.locations import CONF, require_conf, workspace


def compose_command(check: str, backend: str, model: Mapping[str, Any], options: Mapping[str, Any]) -> Settings:
    """Users' values are set afterwards: as override text, a path with `=`, `,` or `${` would be parsed."""
    backend, located = engine_choice(backend)
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        groups = ["model=local", f"backend={require_conf('backend', backend)}", f"check={check}"]
        config = _plain(hydra.compose("config", groups), allow_missing=True)
    for group, values in (("model", model), ("backend", located), ("check", options)):
        config[group] |= {key: value for key, value in values.items() if value is not None}
    return validated(Settings, config, "arguments")


def compose_contract_check(check: str) -> Settings:
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return validated(Settings, _plain(hydra.compose("config", [f"check={check}"])), f"check {check}")


def run_hydra(arguments: Sequence[str]) -> int:
    """The gravest exit code among the jobs. A job that fails stops no other."""
    codes = []

    @hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
    def job(config: DictConfig) -> None:
        codes.append(exit_code_of(lambda: run_and_report(validated(Settings, _plain(config), "config"))))

    def start() -> int:
        sys.argv = ["logitproof run", *arguments]
        OmegaConf.register_new_resolver("workspace", lambda: str(workspace()), replace=True)
        try:
            job()
        except SystemExit as stop:
            # Hydra has explained a bad override and left with 1, which here would mean a failed check.
            return BAD_INPUT if stop.code else 0
        return gravest(codes)

    return exit_code_of(start)


def _plain(config: DictConfig, allow_missing: bool = False) -> dict[str, Any]:
    try:
        return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=not allow_missing))
    except OmegaConfBaseException as error:
        raise InputError(f"config: {error.full_key}: {str(error).splitlines()[0]}") from error
