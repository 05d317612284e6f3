"""The settings of the checks that judge or trace a model."""

from functools import partial
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt

from logitproof.formats.options import DeviceName, HtmlFile, MaxTokens, OneOrMore, Option, PathOption, PromptFile
from logitproof.formats.validation import Closed, causes_among
from logitproof.results.causes import CAUSES

OPTIMIZED_ROUNDING = "optimized_rounding"


class VerifySettings(Closed):
    name: Literal["verify"] = "verify"
    prompts: PromptFile = None
    max_tokens: MaxTokens = 2048
    allow: Annotated[
        OneOrMore,
        AfterValidator(partial(causes_among, known={*CAUSES, "inconclusive", OPTIMIZED_ROUNDING})),
        Option(
            "Turn findings of this cause into warnings; 'inconclusive' exits 0 on that verdict.", "CAUSE", repeated=True
        ),
    ] = Field(default=[])
    strict: Annotated[bool, Option("Exit 1 on a warning too.")] = False
    reference: Annotated[
        Literal["auto", "transformers"],
        Option("With 'transformers', a family that has built-in steps is judged like one that has none."),
    ] = "auto"
    headers_only: Annotated[
        bool,
        Option(
            "Judge the settings, tokenizer, stop tokens and chat template, and download no weights. "
            "The verdict is never a pass."
        ),
    ] = False
    device: DeviceName = "cpu"
    html: HtmlFile = None


class ParitySettings(Closed):
    name: Literal["parity"] = "parity"
    prompts: PromptFile = None


class TraceSettings(Closed):
    name: Literal["trace"] = "trace"
    out: Annotated[str, PathOption("The .safetensors or .npz file to write.")]
    prompts: PromptFile = None
    index: Annotated[NonNegativeInt, Option("Which prompt to trace, counting from 0.")] = 0
    taps: Annotated[
        OneOrMore, Option("Keep only these tensors, as in blk.0.q, resid_post or 'blk.3.*'.", flag="tap", repeated=True)
    ] = Field(default=["*"])
    max_tokens: MaxTokens = 2048
