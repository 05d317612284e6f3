"""All that a run is told: its model, its backend and its check."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Annotated, Any

from pydantic import Field

from logitproof.ablation.checks import AblateCheck, DeviceParityCheck
from logitproof.conformance.checks import ConformCheck
from logitproof.conformance.shipped import with_engine_chosen
from logitproof.engines.registry import BackendSettings, engine_choice
from logitproof.formats.conf import read_conf
from logitproof.formats.validation import Closed, validated
from logitproof.model.profile import ModelSettings
from logitproof.publish.checks import ConvertCheck, FetchCheck, QualityCheck, QuantizeCheck, RepairCheck
from logitproof.steering.checks import CalibrateCheck, SteerCheck
from logitproof.verify.checks import ParityCheck, TraceCheck, VerifyCheck

ModelCheck = (
    FetchCheck
    | ConvertCheck
    | QualityCheck
    | RepairCheck
    | QuantizeCheck
    | TraceCheck
    | VerifyCheck
    | ParityCheck
    | AblateCheck
    | DeviceParityCheck
    | CalibrateCheck
    | SteerCheck
    | ConformCheck
)


class Settings(Closed):
    model: ModelSettings
    backend: BackendSettings
    check: Annotated[ModelCheck, Field(discriminator="name")]
    receipt: str | None = None
    replay: bool = True


def settings_for(check: str, arguments: Mapping[str, Any], replay: bool = True) -> Settings:
    """Lays a command's or a function's arguments over `conf/`. None leaves a value as it is there.

    `path`, `source` and `type` are the model's, `engine` and `cache_type` the backend's, and the rest the check's.
    """
    given = {key: fspath(x) if isinstance(x, PathLike) else x for key, x in arguments.items() if x is not None}
    given = with_engine_chosen(given) if check == "conform" else given
    backend, located = engine_choice(given.pop("engine", "none"), given.pop("cache_type", None))
    model = {key: given.pop(key) for key in ("path", "source", "type") if key in given}
    config: dict[str, Any] = {"replay": replay}
    for group, name, values in (("model", "local", model), ("backend", backend, located), ("check", check, given)):
        config[group] = read_conf(group, name) | values
    return validated(Settings, config, "arguments")
