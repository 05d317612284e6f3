"""The settings of the checks that make, mend and measure a model's files."""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from logitproof.formats.options import ByteCount, DeviceName, HtmlFile, MemoryLimit, OneOrMore, Option, PathOption
from logitproof.formats.validation import Closed, causes_among
from logitproof.locations import PROMPTS, user_path
from logitproof.results.causes import CAUSES

QUALITY_TEXT, CALIBRATION_TEXT = (PROMPTS / "texts" / f"{name}.txt" for name in ("quality", "calibration"))
GGUFToWrite = Annotated[str, PathOption("The GGUF to write.")]


class ConvertSettings(Closed):
    name: Literal["convert"] = "convert"
    out: Annotated[str | None, PathOption("The GGUF to write; for a profile, data/models/NAME/TYPE.gguf.")] = None


class QualitySettings(Closed):
    name: Literal["quality"] = "quality"
    files: Annotated[
        OneOrMore,
        Field(min_length=1),
        PathOption("The GGUF files to measure, or folders of them.", repeated=True),
    ]
    text: Annotated[str | None, PathOption("A long text to use instead of the built-in one.", decides="value")] = None
    context: Annotated[
        Annotated[int, Field(ge=4)] | None,
        Option("The tokens in each chunk; by default 512, if the model takes so many."),
    ] = None
    chunks: Annotated[PositiveInt | None, Option("Run only this many chunks of the text.")] = None
    markdown: Annotated[str | None, PathOption("Write the table here, and a plot beside it as NAME-kl.png.")] = None
    max_kl: Annotated[
        Annotated[float, Field(ge=0, allow_inf_nan=False)] | None, Option("Exit 1 if a file's mean KL is above this.")
    ] = None
    weights_only: Annotated[
        bool,
        Option("Run the files in float32, as BLAS builds of llama.cpp do. Its own kernels also round the activations."),
    ] = False
    device: DeviceName = "cpu"
    html: HtmlFile = None

    @property
    def text_path(self) -> Path:
        return QUALITY_TEXT if self.text is None else user_path(self.text)


class RepairSettings(Closed):
    name: Literal["repair"] = "repair"
    out: GGUFToWrite
    imatrix: Annotated[str | None, PathOption("The importance matrix that the file was made with.")] = None
    keep: Annotated[
        OneOrMore,
        AfterValidator(partial(causes_among, known=CAUSES)),
        Option("Leave differences of this cause as they are.", "CAUSE", repeated=True),
    ] = Field(default=[])
    html: HtmlFile = None


class QuantizeSettings(Closed):
    name: Literal["quantize"] = "quantize"
    out: GGUFToWrite
    size: Annotated[ByteCount, Option("The file's largest size, as in 4.2G.", "SIZE")] = None
    like: Annotated[str | None, Option("Match the size of a preset, such as Q4_K_M.", "PRESET")] = None
    text: Annotated[str | None, PathOption("A long text like those that the model will see.")] = None
    chunks: Annotated[PositiveInt, Option("The most chunks of 512 tokens to fit on.")] = 32
    imatrix: Annotated[str | None, PathOption("Use this importance matrix of llama.cpp's.")] = None
    save_imatrix: Annotated[str | None, PathOption("Save the importance matrix that is made.")] = None
    recipe: Annotated[str | None, PathOption("Write llama-quantize's --tensor-type-file.")] = None
    device: DeviceName = "cpu"
    memory: MemoryLimit = None
    html: HtmlFile = None

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if (self.size is None) == (self.like is None):
            raise ValueError("give either a size, as in --size 4.2G, or a preset to match, as in --like Q4_K_M")
        if self.imatrix is not None and self.save_imatrix is not None:
            raise ValueError("with --imatrix, no importance matrix is made that --save-imatrix could save")
        return self

    def written(self) -> dict[str, Path]:
        names = {"out": self.out, "recipe": self.recipe, "save_imatrix": self.save_imatrix}
        return {key: user_path(name) for key, name in names.items() if name is not None}
