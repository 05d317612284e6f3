"""The checks that make a model's files."""

from typing import Literal

from logitproof.formats.validation import Closed


class FetchSettings(Closed):
    name: Literal["fetch"]


class ConvertSettings(Closed):
    name: Literal["convert"]
    out: str | None
