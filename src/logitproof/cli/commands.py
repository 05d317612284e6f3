"""The commands. Only typer is imported here, so that `--help` is quick."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Tells whether a GGUF file and the engine that runs it compute the model they claim to.",
    epilog="Exit codes: 0 done or pass, 1 fail, 2 bad input or usage, 3 inconclusive.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

_NAMES = "checkpoint folder, Hugging Face id[@revision], or name in conf/model/"
_ENGINES = "llamacpp, numpy, torch, transformers, a trace file, a llama-server's address, or none."
Model = Annotated[str, Argument(metavar="MODEL", help=f"A GGUF file, {_NAMES}.")]
Prompts = Annotated[str | None, Option(metavar="FILE", help="A .txt or .jsonl file instead of the built-in probes.")]
MaxTokens = Annotated[int | None, Option(min=1, help="The longest prompt accepted. Memory grows with its square.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]


@app.command()
def verify(
    model: Model,
    source: Annotated[str | None, Option(metavar="SRC", help=f"What the GGUF was made from: a {_NAMES}.")] = None,
    engine: Annotated[str, Option(metavar="E", help=_ENGINES)] = "llamacpp",
    prompts: Prompts = None,
    max_tokens: MaxTokens = None,
    html: Annotated[str | None, Option(metavar="FILE", help="Also write the HTML report here.")] = None,
    json: Json = False,
) -> None:
    """Check a GGUF against its source, and an engine against the reference."""
    options = {"prompts": prompts, "max_tokens": max_tokens, "html": html}
    _run("verify", engine, {"path": model, "source": source}, options, json)


@app.command()
def convert(
    source: Annotated[str, Argument(metavar="SRC", help=f"A {_NAMES}.")],
    out: Annotated[str, Option(metavar="FILE", help="The GGUF to write.")],
    type: Annotated[str, Option(help="f32, f16, bf16, q8_0, or another of llama.cpp's, such as q4_k_m.")] = "f32",
    json: Json = False,
) -> None:
    """Convert a checkpoint to GGUF."""
    _run("convert", "none", {"path": source, "type": type}, {"out": out}, json)


@app.command()
def trace(
    model: Model,
    out: Annotated[str, Option(metavar="FILE", help="The .safetensors or .npz file to write.")],
    backend: Annotated[str, Option(help="numpy, torch, transformers or llamacpp.")] = "numpy",
    prompts: Prompts = None,
    index: Annotated[int, Option(min=0, help="Which prompt to trace, counting from 0.")] = 0,
    tap: Annotated[list[str] | None, Option(help="Keep only this tap, role or pattern. May be repeated.")] = None,
    max_tokens: MaxTokens = None,
    json: Json = False,
) -> None:
    """Write the intermediate tensors of one prompt."""
    options = {"out": out, "prompts": prompts, "index": index, "taps": tap, "max_tokens": max_tokens}
    _run("trace", backend, {"path": model}, options, json)


@app.command()
def inspect(
    file: Annotated[str, Argument(metavar="FILE", help="A GGUF file, or its first shard.")], json: Json = False
) -> None:
    """Validate and describe a GGUF, and say whether it can be run."""
    from logitproof.cli.exit_codes import exit_code_of
    from logitproof.cli.inspection import print_inspection

    raise typer.Exit(exit_code_of(lambda: print_inspection(file, json), json))


@app.command()
def accept(json: Json = False) -> None:
    """Run the acceptance contract: the 14 checks that logitproof itself is right."""
    from logitproof.cli.acceptance import run_contract
    from logitproof.cli.exit_codes import exit_code_of

    raise typer.Exit(exit_code_of(lambda: run_contract(json), json))


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []})
def run(context: typer.Context) -> None:
    """Hydra's command line: [-m] model=... backend=... check=..."""
    from logitproof.cli.composition import run_hydra

    raise typer.Exit(run_hydra(context.args))


@app.command()
def ui(port: Annotated[int, Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000) -> None:
    """Show the logged runs in MLflow's UI."""
    from logitproof.cli.exit_codes import exit_code_of
    from logitproof.evidence.store import serve_ui
    from logitproof.locations import workspace

    raise typer.Exit(exit_code_of(lambda: serve_ui(workspace(), port)))


def _run(check: str, backend: str, model: dict[str, Any], options: dict[str, Any], as_json: bool) -> NoReturn:
    from logitproof.cli.exit_codes import exit_code_of
    from logitproof.errors import NoReferenceError
    from logitproof.model.model import MissingWeight, open_model

    def job() -> int:
        # A malformed file is refused in half the time if it does not wait for Hydra to load.
        if (path := Path(model["path"])).is_file():
            with suppress(NoReferenceError, *(MissingWeight,) * bool(model.get("source"))):
                open_model(path)
        from logitproof.cli.composition import compose_command
        from logitproof.cli.outcome import run_and_report

        return run_and_report(compose_command(check, backend, model, options), as_json)

    raise typer.Exit(exit_code_of(job, as_json))
