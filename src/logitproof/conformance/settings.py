"""The settings of `conform`."""

from functools import partial
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat

from logitproof.errors import suggestion
from logitproof.formats.options import HtmlFile, OneOrMore, Option, PathOption
from logitproof.formats.validation import Closed, causes_among
from logitproof.results.causes import CAUSES

CHECKPOINT = "checkpoint"
GGUF_TYPES = ("f32", "f16", "q8_0", "q4_0")
TYPES = (CHECKPOINT, *GGUF_TYPES)
"""A kit has each model in these forms. The exact ones come first, since a fault shows best in them."""
REFUSED = 77
"""A command exits with this if its engine refuses the model. It is the code by which GNU's tests say "skipped"."""


def _in_order(given: list[str]) -> list[str]:
    names = {name.strip().lower() for each in given for name in each.split(",")}
    if unknown := names.difference(TYPES):
        raise ValueError(f"a kit has no type {min(unknown)!r}; {suggestion(min(unknown), TYPES)}")
    return [name for name in TYPES if name in names]


class ConformSettings(Closed):
    name: Literal["conform"] = "conform"
    kit: Annotated[str, PathOption("The folder that `logitproof kit` wrote.")]
    command: Annotated[
        str | None,
        Option(
            "A program that runs your engine on {model} and on the JSON list of ids in the file {tokens}, and writes "
            f"{{trace}}. It runs without a shell, and exits with {REFUSED} if the engine refuses the model.",
            "LINE",
        ),
    ] = None
    types: Annotated[
        OneOrMore,
        AfterValidator(_in_order),
        Option(
            f"The form in which the engine gets each model: {', '.join(TYPES)}. "
            "The default is every GGUF, or the checkpoint for an engine that is known to take no GGUF.",
            "T",
            flag="type",
            repeated=True,
        ),
    ] = Field(default=[])
    models: Annotated[
        OneOrMore, Option("Run only these models, as in llama or 'qwen*'.", "NAME", flag="model", repeated=True)
    ] = Field(default=[])
    skip: Annotated[OneOrMore, Option("Leave these models out.", "NAME", repeated=True)] = Field(default=[])
    allow: Annotated[
        OneOrMore,
        AfterValidator(partial(causes_among, known=CAUSES)),
        Option("Turn findings of this cause into warnings.", "CAUSE", repeated=True),
    ] = Field(default=[])
    timeout: Annotated[
        PositiveFloat,
        Field(le=10**6),
        Option("The seconds that a command, or your build of llama.cpp, may take on one file.", "S"),
    ] = 300.0
    label: Annotated[str | None, Option("What to call the engine in the result, as in 'my engine 1.2'.", "TEXT")] = None
    junit: Annotated[str | None, PathOption("Also write the result as JUnit XML here.")] = None
    html: HtmlFile = None
