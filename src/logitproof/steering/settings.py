"""The settings of the checks that steer a model."""

from typing import Annotated, Literal

from pydantic import Field, FiniteFloat, PositiveInt

from logitproof.formats.options import DeviceName, HtmlFile, MaxTokens, OneOrMore, Option, PathOption
from logitproof.formats.validation import Closed

NewTokens = Annotated[PositiveInt, Option("The most tokens to generate.")]


class CalibrateSettings(Closed):
    name: Literal["calibrate"] = "calibrate"
    positive: Annotated[
        str, PathOption("Prompts that show the wanted trait, or a built-in set: french, capitals.", decides="suffix")
    ]
    negative: Annotated[
        str, PathOption("The same prompts without it, line by line, or the built-in english.", decides="suffix")
    ]
    out: Annotated[str, PathOption("The vector to write.")]
    layer: Annotated[int | None, Option("The block at which to steer. By default, the best is searched for.")] = None
    strength: Annotated[
        Annotated[float, Field(gt=0, le=1e6)] | None,
        Option("The vector's length, in multiples of the two sets' mean difference; with a layer, 1 by default."),
    ] = None
    site: Annotated[str | None, Option("The tensor at which the sets are compared; by default, the hook.", "S")] = None
    hook: Annotated[str | None, Option("The tensor that is steered: resid_post, ffn_out or attn_out.", "H")] = None
    mode: Annotated[Literal["add", "project"], Option("Add the direction, or project it out.")] = "add"
    method: Annotated[Literal["mean", "pca"], Option("How to derive the direction.")] = "mean"
    per_stream: Annotated[bool, Option("Derive one direction for each residual stream.")] = False
    max_tokens: MaxTokens = 2048
    new_tokens: NewTokens = 32
    device: DeviceName = "cpu"
    html: HtmlFile = None


class SteerSettings(Closed):
    name: Literal["steer"] = "steer"
    vectors: Annotated[
        OneOrMore, Field(min_length=1), PathOption("A GLP file or control vector.", flag="vector", repeated=True)
    ]
    prompt: Annotated[
        str, Field(max_length=2**20), Option("What to ask, through the chat template if there is one.", "TEXT")
    ]
    alpha: Annotated[FiniteFloat | None, Option("The factor on the vector, instead of the one in its file.")] = None
    raw: Annotated[bool, Option("Continue the text, without the chat template.")] = False
    any_model: Annotated[bool, Option("Allow a vector of another model of this shape.")] = False
    new_tokens: NewTokens = 64
