"""The commands. Each imports its work only when it runs, so that `--help` is quick."""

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
from logitproof.ablation.settings import AblateSettings
from logitproof.cli import options as o
from logitproof.cli.process import Stopped, as_a_command
from logitproof.conformance.settings import ConformSettings
from logitproof.formats.options import options_of
from logitproof.publish.settings import ConvertSettings, QualitySettings, QuantizeSettings, RepairSettings
from logitproof.steering.settings import CalibrateSettings, SteerSettings
from logitproof.verify.settings import TraceSettings, VerifySettings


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
    "a folder with your own build of llama.cpp, or a server's address, with #NAME after it where it serves "
    "several models. With none, only the file is checked."
)
_ENGINES_FOR_A_KIT = (
    "The engine to check, as for verify: llamacpp (the default without --command), transformers, "
    "a folder with your own build of llama.cpp, or a server's address. It may also be mlx-lm or tinygrad."
)
_CACHE_TYPE = (
    "The type of the engine's KV cache, such as f16, q8_0 or q4_0. llama.cpp is run with it, "
    "and a server or a trace is allowed its rounding."
)
_MODEL_OR_RELEASE = (
    f"A {o.GGUF_NAMES}; a {o.CHECKPOINT_NAMES}; or a release, which is a folder or a repository of GGUF files."
)
_SOURCE = f"What the GGUF was made from: another GGUF, or a {o.CHECKPOINT_NAMES}."


@app.command()
@o.with_options(VerifySettings, verbose=True)
def verify(
    model: Annotated[str, Argument(metavar="MODEL", help=_MODEL_OR_RELEASE)],
    source: Annotated[str | None, Option(metavar="SRC", help=_SOURCE)] = None,
    engine: Annotated[str, Option(metavar="E", help=_ENGINES)] = "llamacpp",
    cache_type: Annotated[str | None, Option(metavar="T", help=_CACHE_TYPE)] = None,
    markdown: Annotated[
        str | None, Option(metavar="FILE", help="Also write a release's table here, for a model card.")
    ] = None,
    **options: Any,
) -> None:
    """Check a GGUF file or a quantized checkpoint, and the engine that runs it.

    With --source, every weight, setting and token of the file is compared with what it was made from.
    The engine runs the file, and each of its steps is compared with logitproof's own forward pass, the reference.
    """
    _run("verify", path=model, source=source, engine=engine, cache_type=cache_type, release_table=markdown, **options)


@app.command()
def kit(
    folder: Annotated[str, Argument(metavar="FOLDER", help="A new or empty folder.")],
    model: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Write only these models, as in llama or 'qwen*'. May be repeated."),
    ] = None,
    json: o.Json = False,
) -> None:
    """Write a small model of every family, for testing an engine."""

    def job() -> int:
        from logitproof.cli.outcome import Outcome, show
        from logitproof.contract.kit.writing import write_kit
        from logitproof.locations import user_path

        return show(Outcome(write_kit(user_path(folder), model or ())), json)

    _exit(job, json)


@app.command()
@o.with_options(ConformSettings, verbose=True)
def conform(
    kit: Annotated[str, Argument(metavar="KIT", help=options_of(ConformSettings)["kit"].help)],
    engine: Annotated[str | None, Option(metavar="E", help=_ENGINES_FOR_A_KIT)] = None,
    cache_type: Annotated[str | None, Option(metavar="T", help=_CACHE_TYPE)] = None,
    **options: Any,
) -> None:
    """Judge an engine on all the models of a kit.

    A model that the engine refuses is unsupported, and a crash or a hang is a finding.
    """
    _run("conform", kit=kit, engine=engine, cache_type=cache_type, **options)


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
@o.with_options(ConvertSettings)
def convert(
    source: Annotated[str, Argument(metavar="SRC", help=f"A {o.CHECKPOINT_NAMES}.")],
    out: Annotated[str, Option(metavar="FILE", help="The GGUF to write.")],
    type: Annotated[
        str, Option(help="The weights' type: f32, f16, bf16, q8_0, or another of llama.cpp's, such as q4_k_m.")
    ] = "f32",
    **options: Any,
) -> None:
    """Convert a checkpoint to GGUF."""
    _run("convert", path=source, type=type, out=out, **options)


@app.command()
@o.with_options(QualitySettings)
def quality(
    files: Annotated[list[str], Argument(metavar="FILE...", help=f"A folder of GGUF files, or a {o.GGUF_NAMES}.")],
    source: Annotated[str, Option(metavar="SRC", help=_SOURCE)],
    **options: Any,
) -> None:
    """Measure the KL and perplexity of files, for a model card."""
    _run("quality", path=source, files=files, **options)


@app.command()
@o.with_options(RepairSettings, verbose=True)
def repair(
    file: Annotated[str, Argument(metavar="FILE", help=f"A {o.GGUF_NAMES}. It is never changed.")],
    source: Annotated[str, Option(metavar="SRC", help=_SOURCE)],
    **options: Any,
) -> None:
    """Mend what verify finds in a GGUF, and verify the result."""
    _run("repair", path=file, source=source, **options)


@app.command()
@o.with_options(QuantizeSettings, verbose=True)
def quantize(
    source: Annotated[str, Argument(metavar="SRC", help=f"An unquantized GGUF, or a {o.CHECKPOINT_NAMES}.")],
    **options: Any,
) -> None:
    """Quantize to a size, spending bits where they help most."""
    _run("quantize", path=source, **options)


@app.command()
@o.with_options(TraceSettings)
def trace(
    model: o.ModelArgument,
    backend: Annotated[str, Option(help="What runs the model: numpy, torch, transformers or llamacpp.")] = "numpy",
    source: o.SourceOption = None,
    **options: Any,
) -> None:
    """Write the intermediate tensors (taps) of one prompt to a file."""
    _run("trace", path=model, source=source, engine=backend, **options)


@app.command()
@o.with_options(AblateSettings)
def ablate(model: o.ModelArgument, source: o.SourceOption = None, **options: Any) -> None:
    """Measure how much each layer, head, FFN or expert matters."""
    _run("ablate", path=model, source=source, **options)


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
@o.with_options(AblateSettings, only=("prompts", "ablation", "device", "tf32", "memory"))
def fleet(
    folders: Annotated[list[str] | None, Argument(metavar="[DIR]...", help="Folders to search.")] = None,
    stores: Annotated[bool, Option(help="Also search the stores of Ollama, LM Studio, llama.cpp and the Hub.")] = True,
    components: Annotated[str, Option(metavar="LIST", help=options_of(AblateSettings)["components"].help)] = "layer",
    **options: Any,
) -> None:
    """Find the GGUF files on this machine, and ablate each."""
    from logitproof.cli.fleet import run_fleet

    replay, json = not options.pop("no_replay"), options.pop("json")
    _exit(lambda: run_fleet(folders or (), stores, options | {"components": components}, replay, json), json)


@app.command()
@o.with_options(CalibrateSettings)
def calibrate(model: o.ModelArgument, source: o.SourceOption = None, **options: Any) -> None:
    """Derive a steering vector, and measure what it does."""
    _run("calibrate", path=model, source=source, **options)


@app.command()
@o.with_options(SteerSettings)
def steer(model: o.ModelArgument, source: o.SourceOption = None, **options: Any) -> None:
    """Generate with and without a steering vector, side by side."""
    _run("steer", path=model, source=source, **options)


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
    """Fail unless every stage of a pipeline passed."""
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
    """Write the code hashes that a pipeline's stages depend on."""
    from logitproof.cli.project import write_code_hashes

    _exit(lambda: write_code_hashes(folder))


def _exit(job: Callable[[], int], as_json: bool = False) -> NoReturn:
    from logitproof.cli.exit_codes import exit_code_of

    raise typer.Exit(exit_code_of(job, as_json))


def _run(
    check: str,
    *,
    no_replay: bool,
    json: bool,
    verbose: bool = False,
    release_table: str | None = None,
    **arguments: Any,
) -> None:
    from logitproof.errors import NoReferenceError
    from logitproof.formats.gguf_reader import read_gguf
    from logitproof.model.model import model_from_gguf

    def job() -> int:
        # A malformed file is refused sooner if it does not wait for the checks to load.
        if (path := Path(arguments.get("path", ""))).is_file():
            file = read_gguf(path)
            # For these, a file that contradicts itself is a finding.
            if check not in ("verify", "repair"):
                with suppress(NoReferenceError):
                    model_from_gguf(file)
        from logitproof.cli.outcome import run_logged, show
        from logitproof.cli.release import run_release
        from logitproof.evidence.release import open_release
        from logitproof.evidence.settings import settings_for

        settings = settings_for(check, arguments, replay=not no_replay)
        if check == "verify" and (release := open_release(settings, release_table)):
            return show(run_release(release), json, verbose=verbose)
        return show(run_logged(settings), json, verbose=verbose)

    _exit(job, json)
