"""The checks that sweep a model."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    PositiveInt,
)

from logitproof.ablation.components import require_known
from logitproof.formats.sizes import parse_size
from logitproof.formats.validation import Closed, comma_separated


class AblateSettings(Closed):
    name: Literal["ablate"]
    prompts: str | None
    max_tokens: PositiveInt
    components: Annotated[list[str], BeforeValidator(comma_separated), AfterValidator(require_known)]
    ablation: Literal["zero", "mean"]
    device: str
    tf32: bool
    memory: Annotated[int | None, BeforeValidator(lambda size: None if size is None else parse_size(size))]
    html: str | None


class DeviceParitySettings(Closed):
    name: Literal["device_parity"]
    device: str
