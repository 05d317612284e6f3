"""The commands. Only typer is imported here, so that `--help` is quick."""

import atexit
import gc
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from json import dumps
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from logitproof import __version__
from logitproof.cli import options as o
from logitproof.cli.process import Stopped, as_a_command


class _Commands(TyperGroup):
    def main(self, args: Sequence[str] | None = None, *more: Any, **options: Any) -> Any:
        self._wants_json = "--json" in (sys.argv[1:] if args is None else args)
        with as_a_command():
            return super().main(args, *more, **options)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with self._ending_plainly():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with self._ending_plainly():
            return super().invoke(ctx)

    @contextmanager
    def _ending_plainly(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt as stop:
            typer.echo("interrupted; finished runs are kept, and no file is left half written", err=True)
            raise typer.Exit(128 + (stop.number if isinstance(stop, Stopped) else signal.SIGINT)) from None
        except Exception as error:
            # Typer does not export the class of its usage errors.
            if self._wants_json and hasattr(error, "format_message"):
                typer.echo(dumps({"error": error.format_message()}))
            raise


app = typer.Typer(
    cls=_Commands,
    help="Tells whether a GGUF file and the engine that runs it compute the model they claim to.",
    epilog="Exit codes: 0 done or pass, 1 fail, 2 bad input or usage, 3 inconclusive.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"logitproof {__version__}")
        raise typer.Exit


@app.callback()
def _own_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Full collections of what the libraries import, and one more at exit, would take a fifth of a short command.
    gc.set_threshold(*gc.get_threshold()[:2], 300)
    atexit.register(gc.freeze)
    app()


_ENGINES = (
    "The engine to check: llamacpp, numpy, torch, transformers, a trace file that your engine wrote, "
    "a folder with your own build of llama.cpp, or a llama-server's address, with #NAME after it where it serves "
    "several models. With none, only the file is checked."
)
_CACHE_TYPE = (
    "The type of the engine's KV cache, such as f16, q8_0 or q4_0. llama.cpp is run with it, "
    "and a server or a trace is allowed its rounding."
)
_WEIGHTS_ONLY = "Run the files in float32, as BLAS builds of llama.cpp do. Its own kernels also round the activations."
_SOURCE = f"What the GGUF was made from: another GGUF, or a {o.CHECKPOINT_NAMES}."
_ALLOW = "Turn findings of this cause into warnings; 'inconclusive' exits 0 on that verdict. May be repeated."


@app.command()
def verify(
    model: o.ModelArgument,
    source: Annotated[str | None, Option(metavar="SRC", help=_SOURCE)] = None,
    engine: Annotated[str, Option(metavar="E", help=_ENGINES)] = "llamacpp",
    cache_type: Annotated[str | None, Option(metavar="T", help=_CACHE_TYPE)] = None,
    prompts: o.PromptsOption = None,
    max_tokens: o.MaxTokens = None,
    allow: Annotated[list[str] | None, Option(metavar="CAUSE", help=_ALLOW)] = None,
    strict: Annotated[bool, Option("--strict", help="Exit 1 on a warning too.")] = False,
    device: o.DeviceOption = "cpu",
    html: o.Html = None,
    verbose: o.Verbose = False,
    no_replay: o.NoReplay = False,
    json: o.Json = False,
) -> None:
    """Check a GGUF file, and the engine that runs it.

    With --source, every weight, setting and token of the file is compared with what it was made from.
    The engine runs the file, and each of its steps is compared with logitproof's own forward pass, the reference.
    """
    options = {"prompts": prompts, "max_tokens": max_tokens, "allow": allow, "strict": strict}
    rest = {"device": device, "html": html}
    subject = {"path": model, "source": source}
    _run("verify", engine, subject, {**options, **rest}, no_replay, json, verbose, cache_type)


@app.command()
def inspect(
    file: Annotated[str, Argument(metavar="FILE", help=f"A {o.GGUF_NAMES}.")],
    template: Annotated[bool, Option("--template", help="Print only the chat template, whole.")] = False,
    json: o.Json = False,
) -> None:
    """Validate and describe a GGUF, and say whether it can be run."""
    from logitproof.cli.inspection import print_inspection

    _exit(lambda: print_inspection(file, template, json), json)


@app.command()
def convert(
    source: Annotated[str, Argument(metavar="SRC", help=f"A {o.CHECKPOINT_NAMES}.")],
    out: o.GGUFToWrite,
    type: Annotated[
        str, Option(help="The weights' type: f32, f16, bf16, q8_0, or another of llama.cpp's, such as q4_k_m.")
    ] = "f32",
    no_replay: o.NoReplay = False,
    json: o.Json = False,
) -> None:
    """Convert a checkpoint to GGUF."""
    _run("convert", "none", {"path": source, "type": type}, {"out": out}, no_replay, json)


@app.command()
def quality(
    files: Annotated[list[str], Argument(metavar="FILE...", help=f"A folder of GGUF files, or a {o.GGUF_NAMES}.")],
    source: Annotated[str, Option(metavar="SRC", help=_SOURCE)],
    text: Annotated[str | None, Option(metavar="FILE", help="A long text to use instead of the built-in one.")] = None,
    context: Annotated[int | None, Option(min=4, help="The tokens in each chunk; 512 by default.")] = None,
    chunks: Annotated[int | None, Option(min=1, help="Run only this many chunks of the text.")] = None,
    markdown: Annotated[str | None, Option(metavar="FILE", help="Write the table here, and a plot beside it.")] = None,
    max_kl: Annotated[float | None, Option(help="Exit 1 if a file's mean KL is above this.")] = None,
    weights_only: Annotated[bool, Option("--weights-only", help=_WEIGHTS_ONLY)] = False,
    device: o.DeviceOption = "cpu",
    html: o.Html = None,
    no_replay: o.NoReplay = False,
    json: o.Json = False,
) -> None:
    """Measure the KL and perplexity of files, for a model card."""
    measured = {"files": files, "text": text, "context": context, "chunks": chunks, "max_kl": max_kl}
    rest = {"markdown": markdown, "weights_only": weights_only, "device": device, "html": html}
    _run("quality", "none", {"path": source}, {**measured, **rest}, no_replay, json)


@app.command()
def repair(
    file: Annotated[str, Argument(metavar="FILE", help=f"A {o.GGUF_NAMES}. It is never changed.")],
    source: Annotated[str, Option(metavar="SRC", help=_SOURCE)],
    out: o.GGUFToWrite,
    imatrix: Annotated[
        str | None, Option(metavar="FILE", help="The importance matrix that FILE was made with.")
    ] = None,
    keep: Annotated[
        list[str] | None, Option(metavar="CAUSE", help="Leave differences of this cause as they are. May be repeated.")
    ] = None,
    html: o.Html = None,
    verbose: o.Verbose = False,
    no_replay: o.NoReplay = False,
    json: o.Json = False,
) -> None:
    """Mend what verify finds in a GGUF, and verify the result."""
    options = {"out": out, "imatrix": imatrix, "keep": keep, "html": html}
    _run("repair", "none", {"path": file, "source": source}, options, no_replay, json, verbose)


@app.command()
def quantize(
    source: Annotated[str, Argument(metavar="SRC", help=f"An unquantized GGUF, or a {o.CHECKPOINT_NAMES}.")],
    out: o.GGUFToWrite,
    size: Annotated[str | None, Option("--size", metavar="SIZE", help="The file's largest size, as in 4.2G.")] = None,
    like: Annotated[str | None, Option(metavar="PRESET", help="Match the size of a preset, such as Q4_K_M.")] = None,
    text: Annotated[str | None, Option(metavar="FILE", help="A long text like those that the model will see.")] = None,
    chunks: Annotated[int | None, Option(min=1, help="The most chunks of 512 tokens to fit on; 32 by default.")] = None,
    imatrix: Annotated[str | None, Option(metavar="FILE", help="Use this importance matrix of llama.cpp's.")] = None,
    save_imatrix: Annotated[str | None, Option(metavar="FILE", help="Save the importance matrix that is made.")] = None,
    recipe: Annotated[str | None, Option(metavar="FILE", help="Write llama-quantize's --tensor-type-file.")] = None,
    device: o.DeviceOption = "cpu",
    memory: o.Memory = None,
    html: o.Html = None,
    verbose: o.Verbose = False,
    no_replay: o.NoReplay = False,
    json: o.Json = False,
) -> None:
    """Quantize to a size, spending bits where they help most."""
    target = {"out": out, "size": size, "like": like, "text": text, "chunks": chunks, "imatrix": imatrix}
    rest = {"save_imatrix": save_imatrix, "recipe": recipe, "device": device, "memory": memory, "html": html}
    _run("quantize", "none", {"path": source}, {**target, **rest}, no_replay, json, verbose)


@app.command()
def trace(
    model: o.ModelArgument,
    out: Annotated[str, Option(metavar="FILE", help="The .safetensors or .npz file to write.")],
    backend: Annotated[str, Option(help="What runs the model: numpy, torch, transformers or llamacpp.")] = "numpy",
    prompts: o.PromptsOption = None,
    index: Annotated[int, Option(min=0, help="Which prompt to trace, counting from 0.")] = 0,
    tap: Annotated[
        list[str] | None,
        Option(help="Keep only these tensors, as in blk.0.q, resid_post or 'blk.3.*'. May be repeated."),
    ] = None,
    max_tokens: o.MaxTokens = None,
    no_replay: o.NoReplay = False,
    json: o.Json = False,
) -> None:
    """Write the intermediate tensors (taps) of one prompt to a file."""
    options = {"out": out, "prompts": prompts, "index": index, "taps": tap, "max_tokens": max_tokens}
    _run("trace", backend, {"path": model}, options, no_replay, json)


@app.command()
def ablate(
    model: o.ModelArgument,
    components: o.Components = "layer,attn,ffn",
    top: Annotated[
        int | None,
        Option(metavar="K", min=1, help="Find the K largest quickly: estimate all, and measure only the likeliest."),
    ] = None,
    greedy: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Remove the least important component N times, measuring again after each."),
    ] = None,
    prompts: o.PromptsOption = None,
    ablation: o.Ablation = "zero",
    positions: Annotated[
        str | None,
        Option(metavar="all|last", help="Which predictions count. The default is last if the prompts have answers."),
    ] = None,
    device: o.DeviceOption = "cpu",
    tf32: o.Tf32 = False,
    memory: o.Memory = None,
    source: o.TokenizerOption = None,
    max_tokens: o.MaxTokens = None,
    html: o.Html = None,
    no_replay: o.NoReplay = False,
    json: o.Json = False,
) -> None:
    """Measure how much each layer, head, FFN or expert matters."""
    options = {"components": components, "prompts": prompts, "ablation": ablation, "max_tokens": max_tokens}
    search = {"top": top, "greedy": greedy, "positions": positions}
    rest = {"device": device, "tf32": tf32, "memory": memory, "html": html}
    _run("ablate", "none", {"path": model, "source": source}, options | search | rest, no_replay, json)


@app.command()
def explain(
    run: o.RunArgument,
    prompt: Annotated[int, Option(min=0, help="Which prompt, counting from 0.")],
    position: Annotated[
        int | None,
        Option(min=0, help="The token after which the prediction is made, counting from 0. The default is the last."),
    ] = None,
    top: Annotated[int, Option(min=1, help="How many components to list.")] = 20,
    json: o.Json = False,
) -> None:
    """List what mattered most to one token of an ablate run."""
    from logitproof.cli.stored_runs import explain_run

    _exit(lambda: explain_run(run, prompt, position, top, json), json)


@app.command()
def fleet(
    folders: Annotated[list[str] | None, Argument(metavar="[DIR]...", help="Folders to search.")] = None,
    stores: Annotated[bool, Option(help="Also search the stores of Ollama, LM Studio, llama.cpp and the Hub.")] = True,
    components: o.Components = "layer",
    prompts: o.PromptsOption = None,
    ablation: o.Ablation = "zero",
    device: o.DeviceOption = "cpu",
    tf32: o.Tf32 = False,
    memory: o.Memory = None,
    no_replay: o.NoReplay = False,
    json: o.Json = False,
) -> None:
    """Find the GGUF files on this machine, and ablate each."""
    from logitproof.cli.fleet import run_fleet

    options = {"components": components, "prompts": prompts, "ablation": ablation}
    machine = {"device": device, "tf32": tf32, "memory": memory}
    _exit(lambda: run_fleet(folders or (), stores, options | machine, not no_replay, json), json)


@app.command()
def calibrate(
    model: o.ModelArgument,
    positive: Annotated[
        str, Option(metavar="FILE", help="Prompts that show the wanted trait, or a built-in set: french, capitals.")
    ],
    negative: Annotated[
        str, Option(metavar="FILE", help="The same prompts without it, line by line, or the built-in english.")
    ],
    out: Annotated[str, Option(metavar="FILE", help="The vector to write.")],
    layer: Annotated[
        int | None, Option(help="The block at which to steer. By default, the best is searched for.")
    ] = None,
    strength: Annotated[
        float | None, Option(help="The vector's length, in multiples of the two sets' mean difference.")
    ] = None,
    site: Annotated[
        str | None, Option(metavar="S", help="The tensor at which the sets are compared; by default, --hook.")
    ] = None,
    hook: Annotated[
        str | None, Option(metavar="H", help="The tensor that is steered: resid_post, ffn_out or attn_out.")
    ] = None,
    mode: Annotated[str, Option(metavar="add|project", help="Add the direction, or project it out.")] = "add",
    method: Annotated[str, Option(metavar="mean|pca", help="How to derive the direction.")] = "mean",
    per_stream: Annotated[bool, Option("--per-stream", help="One direction for each residual stream.")] = False,
    source: o.TokenizerOption = None,
    max_tokens: o.MaxTokens = None,
    new_tokens: o.NewTokens = None,
    device: o.DeviceOption = "cpu",
    html: o.Html = None,
    no_replay: o.NoReplay = False,
    json: o.Json = False,
) -> None:
    """Derive a steering vector, and measure what it does."""
    files = {"positive": positive, "negative": negative, "out": out, "html": html}
    recipe = {"layer": layer, "strength": strength, "site": site, "hook": hook, "mode": mode, "method": method}
    rest = {"per_stream": per_stream, "max_tokens": max_tokens, "new_tokens": new_tokens, "device": device}
    _run("calibrate", "none", {"path": model, "source": source}, {**files, **recipe, **rest}, no_replay, json)


@app.command()
def steer(
    model: o.ModelArgument,
    vector: Annotated[list[str], Option(metavar="FILE", help="A GLP file or control vector. May be repeated.")],
    prompt: Annotated[str, Option(metavar="TEXT", help="What to ask, through the chat template if there is one.")],
    alpha: Annotated[float | None, Option(help="The factor on the vector, instead of the one in its file.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")] = False,
    any_model: Annotated[bool, Option("--any-model", help="Allow a vector of another model of this shape.")] = False,
    source: o.TokenizerOption = None,
    new_tokens: o.NewTokens = None,
    no_replay: o.NoReplay = False,
    json: o.Json = False,
) -> None:
    """Generate with and without a steering vector, side by side."""
    options = {"vectors": vector, "prompt": prompt, "alpha": alpha, "new_tokens": new_tokens}
    switches = {"raw": raw, "any_model": any_model}
    _run("steer", "none", {"path": model, "source": source}, {**options, **switches}, no_replay, json)


@app.command()
def accept(no_replay: o.NoReplay = False, json: o.Json = False) -> None:
    """Run the 14 checks that logitproof itself is right."""
    from logitproof.cli.acceptance import run_contract

    _exit(lambda: run_contract(not no_replay, json), json)


@app.command()
def runs(
    code: o.ByCode = None,
    model: o.ByModel = None,
    family: o.ByFamily = None,
    check: o.ByCheck = None,
    properties: o.ByProperty = None,
    limit: Annotated[int, Option(min=1, help="How many to list.")] = 50,
    json: o.Json = False,
) -> None:
    """List the logged runs, newest first."""
    from logitproof.cli.stored_runs import list_runs
    from logitproof.evidence.selection import Selection

    _exit(lambda: list_runs(Selection(code, model, family, check, tuple(properties or ())), limit, json), json)


@app.command()
def diff(before: o.RunArgument, after: o.RunArgument, json: o.Json = False) -> None:
    """Show what changed between two runs, and what held."""
    from logitproof.cli.stored_runs import diff_runs

    _exit(lambda: diff_runs(before, after, json), json)


@app.command()
def invalidate(
    names: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="Run ids, or their first digits.")] = None,
    reason: Annotated[str | None, Option(metavar="TEXT", help="Why the runs are wrong.")] = None,
    replacement: Annotated[str | None, Option(metavar="RUN", help="The corrected run, to link and compare.")] = None,
    code: o.ByCode = None,
    model: o.ByModel = None,
    family: o.ByFamily = None,
    check: o.ByCheck = None,
    properties: o.ByProperty = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would be withdrawn.")] = False,
    json: o.Json = False,
) -> None:
    """Mark runs as wrong, with all runs that used their outputs."""
    from logitproof.cli.stored_runs import invalidate_runs
    from logitproof.evidence.selection import Selection

    selection = Selection(code, model, family, check, tuple(properties or ()))
    _exit(lambda: invalidate_runs(names or (), selection, reason, replacement, dry_run, json), json)


@app.command("import")
def import_result(
    folder: Annotated[str, Argument(metavar="DIR", help="A result folder that the Python API wrote.")],
    json: o.Json = False,
) -> None:
    """Log a result that was made on another machine."""
    from logitproof.cli.stored_runs import import_folder

    _exit(lambda: import_folder(folder, json), json)


@app.command()
def init(
    folder: Annotated[str, Argument(metavar="DIR", help="Where to make the project.")],
    model: Annotated[list[str] | None, Option(metavar="NAME", help="A model of your own. May be repeated.")] = None,
    source: Annotated[
        str | None, Option(metavar="SRC", help=f"What the GGUF files were made from: a {o.CHECKPOINT_NAMES}.")
    ] = None,
    json: o.Json = False,
) -> None:
    """Make a DVC project that checks your own models."""
    from logitproof.cli.project import init_project

    _exit(lambda: init_project(folder, model or (), source, json), json)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []})
def run(context: typer.Context) -> None:
    """Run any check, or a grid, with Hydra's settings."""
    from logitproof.cli.grid import run_hydra

    _exit(lambda: run_hydra(context.args))


@app.command()
def ui(port: Annotated[int, Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000) -> None:
    """Show the logged runs in MLflow's UI."""
    from logitproof.cli.ui import serve_ui

    _exit(lambda: serve_ui(port))


@app.command("gate", hidden=True)
def gate_stage(receipts: Path, report: Path) -> None:
    """A pipeline's last stage."""
    from logitproof.cli.gate import gate, promised_receipts

    _exit(lambda: gate(promised_receipts(receipts), report))


@app.command("figures", hidden=True)
def figures_stage(receipts: Path, folder: Path) -> None:
    """Write the metrics and plots that DVC compares."""
    from logitproof.cli.figures import write_figures
    from logitproof.cli.gate import promised_receipts

    _exit(lambda: write_figures(promised_receipts(receipts), folder))


@app.command("link", hidden=True)
def link_stage(name: str) -> None:
    """Bring a profile's links up to date with the user's own files."""
    from logitproof.cli.project import link_profile

    _exit(lambda: link_profile(name))


@app.command("code-hashes", hidden=True)
def code_stage(folder: Path) -> None:
    """The first stage of a pipeline."""
    from logitproof.cli.project import write_code_hashes

    _exit(lambda: write_code_hashes(folder))


def _exit(job: Callable[[], int], as_json: bool = False) -> NoReturn:
    from logitproof.cli.exit_codes import exit_code_of

    raise typer.Exit(exit_code_of(job, as_json))


def _run(
    check: str,
    backend: str,
    model: dict[str, Any],
    options: dict[str, Any],
    fresh: bool,
    as_json: bool,
    verbose: bool = False,
    cache_type: str | None = None,
) -> None:
    from logitproof.errors import NoReferenceError
    from logitproof.formats.gguf_reader import read_gguf
    from logitproof.model.model import model_from_gguf

    def job() -> int:
        # A malformed file is refused in half the time if it does not wait for Hydra to load.
        if (path := Path(model["path"])).is_file():
            file = read_gguf(path)
            # For these, a file that contradicts itself is a finding.
            if check not in ("verify", "repair"):
                with suppress(NoReferenceError):
                    model_from_gguf(file)
        from logitproof.cli.composition import compose_command
        from logitproof.cli.outcome import run_logged, show

        settings = compose_command(check, backend, model, options, replay=not fresh, cache_type=cache_type)
        return show(run_logged(settings), as_json, verbose)

    _exit(job, as_json)
