"""The arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

CHECKPOINT_NAMES = "checkpoint folder, Hugging Face id[@revision], or built-in name such as smollm2-135m"
GGUF_NAMES = "GGUF file or its first shard, Ollama name, or GGUF on Hugging Face such as owner/repo:Q4_K_M"
_RUN = "A run's id, its first digits, or a result folder."

ModelArgument = Annotated[str, Argument(metavar="MODEL", help=f"A {GGUF_NAMES}; or a {CHECKPOINT_NAMES}.")]
RunArgument = Annotated[str, Argument(metavar="RUN", help=_RUN)]
PromptsOption = Annotated[
    str | None, Option(metavar="FILE", help="Your own prompts: a .txt file with one on each line, or .jsonl or .json.")
]
TokenizerOption = Annotated[str | None, Option("--source", metavar="SRC", help="A checkpoint whose tokenizer to use.")]
GGUFToWrite = Annotated[str, Option(metavar="FILE", help="The GGUF to write.")]
NewTokens = Annotated[int | None, Option(min=1, help="The most tokens to generate.")]
MaxTokens = Annotated[int | None, Option(min=1, help="The most tokens that a prompt may have.")]
Html = Annotated[str | None, Option(metavar="FILE", help="Also write the HTML report here.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Also print what was compared, and what was not checked.")]
NoReplay = Annotated[bool, Option("--no-replay", help="Compute the result again, even if the same run is stored.")]

Components = Annotated[
    str,
    Option(
        metavar="LIST",
        help="What to take out, with commas between: layer, attn, head, conv, ffn, expert, shared, neuron, "
        "or a name such as blk.3.head.2.",
    ),
]
Ablation = Annotated[
    str,
    Option(
        metavar="zero|mean|patch",
        help="Replace a component's output by zero, by its mean, or by its value on the prompt's counterfactual.",
    ),
]
DeviceOption = Annotated[str, Option(metavar="D", help="Where logitproof's own arithmetic runs: cpu, cuda or cuda:N.")]
Tf32 = Annotated[bool, Option("--tf32", help="Allow TF32 products on a GPU: faster, and not exact.")]
Memory = Annotated[
    str | None, Option(metavar="SIZE", help="The most memory to use, as in 2G. With a GPU, this is its memory.")
]

ByCode = Annotated[str | None, Option(metavar="HASH", help="Runs of this code hash or git commit.")]
ByModel = Annotated[str | None, Option(metavar="NAME", help="Runs of this model, by name, path or content hash.")]
ByFamily = Annotated[str | None, Option(metavar="NAME", help="Runs of this family, such as qwen2.")]
ByCheck = Annotated[str | None, Option(metavar="NAME", help="Runs of this check, such as ablate.")]
ByProperty = Annotated[
    list[str] | None, Option("--property", metavar="NAME", help="Runs of models with this, such as untied_head.")
]
