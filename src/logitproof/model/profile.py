"""A model as the settings name it."""

from typing import Annotated

from pydantic import Field

from logitproof.formats.validation import Closed
from logitproof.model.hub import Pin
from logitproof.model.synthetic import Recipe


class ModelSettings(Closed):
    path: str | None = None
    source: str | None = None
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    hub: Pin | None = None
    generated: Recipe | None = None
    links: list[str] | None = None
    """The user's own checkpoint, GGUF or both, whose files are linked into `data/models/NAME/source` at every use."""
    upstream_model: str | None = None
    """Another name, which this profile stands for."""
    label: str | None = None
    """What to call the model in a run's name."""
    type: str = "f32"
