"""Composes a run's config with Hydra, for `run` and `accept`."""

from typing import Annotated, Any, cast

import hydra
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import Field

from logitproof.contract.checks import CensusCheck, ContractCheck, CorpusCheck, PlantingCheck
from logitproof.errors import InputError
from logitproof.evidence.settings import ModelCheck, Settings
from logitproof.formats.validation import validated
from logitproof.locations import CONF

AnyCheck = ModelCheck | ContractCheck | CorpusCheck | PlantingCheck | CensusCheck


class CommandSettings(Settings):
    """The commands also run the contract's checks, which `evidence` may not import."""

    check: Annotated[AnyCheck, Field(discriminator="name")]  # type: ignore[assignment]


def compose_contract_check(check: str) -> Settings:
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return validated(CommandSettings, plain(hydra.compose("config", [f"check={check}"])), f"check {check}")


def plain(config: DictConfig) -> dict[str, Any]:
    try:
        return cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise InputError(f"config: {error.full_key}: {str(error).splitlines()[0]}") from error
