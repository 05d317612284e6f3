"""The settings of a sweep."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from logitproof.formats.options import DeviceName, HtmlFile, MaxTokens, MemoryLimit, Option, PromptFile
from logitproof.formats.validation import Closed, comma_separated

Ablation = Literal["zero", "mean", "patch"]
Positions = Literal["all", "last"]


class AblateSettings(Closed):
    name: Literal["ablate"] = "ablate"
    components: Annotated[
        list[str],
        BeforeValidator(comma_separated),
        Option(
            "What to take out, with commas between: layer, attn, head, conv, ffn, expert, shared, neuron, "
            "or a name such as blk.3.head.2 or blk.3.attn+blk.5.ffn.",
            "LIST",
        ),
    ] = Field(default=["layer", "attn", "ffn"])
    top: Annotated[
        PositiveInt | None, Option("Find the K largest quickly: estimate all, and measure only the likeliest.", "K")
    ] = None
    greedy: Annotated[
        PositiveInt | None, Option("Remove the least important component N times, measuring again after each.", "N")
    ] = None
    prompts: PromptFile = None
    ablation: Annotated[
        Ablation, Option("Replace a component's output by zero, by its mean, or by its value on the counterfactual.")
    ] = "zero"
    positions: Annotated[
        Positions | None, Option("Which predictions count; by default, last if the prompts have answers, or else all.")
    ] = None
    device: DeviceName = "cpu"
    tf32: Annotated[bool, Option("Allow TF32 products on a GPU: faster, and not exact.")] = False
    memory: MemoryLimit = None
    max_tokens: MaxTokens = 32768
    html: HtmlFile = None

    @model_validator(mode="after")
    def _can_be_afforded(self) -> Self:
        if "neuron" in self.components and not self.top:
            raise ValueError("a model has too many neurons to measure each; add --top K, or name one: blk.3.neuron.17")
        if self.greedy and self.top:
            raise ValueError("--greedy looks for the smallest effects and --top for the largest, so give only one")
        return self
