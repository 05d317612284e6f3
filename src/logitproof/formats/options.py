"""Declares a setting once. The commands' options, `conf/check/` and the replay key all follow the declaration.

This module and each package's `settings.py` import no array library, so that `--help` is quick.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, PositiveInt

from logitproof.formats.sizes import parse_size


@dataclass(frozen=True)
class Option:
    """Annotates a field of a settings class."""

    help: str
    metavar: str | None = None
    flag: str | None = None
    """A command calls the option this, and by default as the field is named."""
    repeated: bool = False
    """Says that a command takes the list's items one by one, and not with commas between."""
    decides: Literal["value", "suffix", "nothing"] = "value"
    """Says what of the setting can change a result. The content of a file that is read always counts."""


@dataclass(frozen=True)
class PathOption(Option):
    """Marks a path, which a manifest gives without its folders and which Hydra must not parse."""

    metavar: str | None = "FILE"
    decides: Literal["value", "suffix", "nothing"] = "nothing"


def options_of(settings: type[BaseModel], prefix: str = "") -> dict[str, Option]:
    fields = settings.model_fields.items()
    return {prefix + name: mark for name, field in fields for mark in field.metadata if isinstance(mark, Option)}


def _as_list(items: object) -> object:
    if isinstance(items, str | PathLike):
        items = [items]
    if not isinstance(items, Iterable):
        return items
    return [fspath(each) if isinstance(each, PathLike) else each for each in items]


OneOrMore = Annotated[list[str], BeforeValidator(_as_list)]
ByteCount = Annotated[int | None, BeforeValidator(lambda size: None if size is None else parse_size(size))]

PromptFile = Annotated[
    str | None,
    PathOption(
        "Your own prompts, instead of the built-in ones: a .txt file with one on each line, or .jsonl or .json.",
        decides="suffix",
    ),
]
MaxTokens = Annotated[PositiveInt, Option("The most tokens that a prompt may have.")]
HtmlFile = Annotated[str | None, PathOption("Also write the HTML report here.")]
DeviceName = Annotated[str, Option("Where logitproof's own arithmetic runs: cpu, cuda or cuda:N.", "D")]
MemoryLimit = Annotated[
    ByteCount,
    Option(
        "The most memory to use, as in 2G; by default, half of what is free. With a GPU, this is the card's memory, "
        "and by default most of it.",
        "SIZE",
        decides="nothing",
    ),
]
