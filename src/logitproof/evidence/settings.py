"""The shape of a composed config. Its values live in `conf/`."""

from typing import Annotated

from pydantic import Field

from logitproof.ablation.checks import AblateSettings, DeviceParitySettings
from logitproof.engines.registry import BackendSettings
from logitproof.formats.validation import Closed
from logitproof.model.profile import ModelSettings
from logitproof.publish.checks import ConvertSettings, FetchSettings, QualitySettings, QuantizeSettings, RepairSettings
from logitproof.steering.checks import CalibrateSettings, SteerSettings
from logitproof.verify.checks import ParitySettings, TraceSettings, VerifySettings

ModelCheck = (
    FetchSettings
    | ConvertSettings
    | QualitySettings
    | RepairSettings
    | QuantizeSettings
    | TraceSettings
    | VerifySettings
    | ParitySettings
    | AblateSettings
    | DeviceParitySettings
    | CalibrateSettings
    | SteerSettings
)


class Settings(Closed):
    model: ModelSettings
    backend: BackendSettings
    check: Annotated[ModelCheck, Field(discriminator="name")]
    receipt: str | None = None
    replay: bool = True
