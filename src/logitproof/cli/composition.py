"""Composes a run's config with Hydra, for the plain commands."""

from collections.abc import Mapping
from typing import Annotated, Any, cast

import hydra
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import Field

from logitproof.contract.checks import ContractSettings, CorpusSettings, PlantingSettings
from logitproof.engines.registry import engine_choice
from logitproof.errors import InputError
from logitproof.evidence.settings import ModelCheck, Settings
from logitproof.formats.conf import require_conf
from logitproof.formats.validation import validated
from logitproof.locations import CONF

AnyCheck = ModelCheck | ContractSettings | CorpusSettings | PlantingSettings


class CommandSettings(Settings):
    """The commands also run the contract's checks, which `evidence` may not import."""

    check: Annotated[AnyCheck, Field(discriminator="name")]  # type: ignore[assignment]


def compose_command(
    check: str,
    backend: str,
    model: Mapping[str, Any],
    options: Mapping[str, Any],
    replay: bool,
    cache_type: str | None = None,
) -> Settings:
    """Users' values are set afterwards: as override text, a path with `=`, `,` or `${` would be parsed."""
    backend, located = engine_choice(backend, cache_type)
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        groups = ["model=local", f"backend={require_conf('backend', backend)}", f"check={check}"]
        config = plain(hydra.compose("config", groups), allow_missing=True)
    for group, values in (("model", model), ("backend", located), ("check", options)):
        config[group] |= {key: value for key, value in values.items() if value is not None}
    return validated(Settings, config | {"replay": replay}, "arguments")


def compose_contract_check(check: str) -> Settings:
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return validated(CommandSettings, plain(hydra.compose("config", [f"check={check}"])), f"check {check}")


def plain(config: DictConfig, allow_missing: bool = False) -> dict[str, Any]:
    try:
        return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=not allow_missing))
    except OmegaConfBaseException as error:
        raise InputError(f"config: {error.full_key}: {str(error).splitlines()[0]}") from error
