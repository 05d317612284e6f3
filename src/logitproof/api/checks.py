"""The checks as functions. Each takes `folder`, a new or empty one to fill with the result and its manifest."""

import tempfile
from collections.abc import Iterable, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal, Protocol

from logitproof.evidence.release import open_release, perform_release
from logitproof.evidence.runs import perform
from logitproof.evidence.settings import settings_for
from logitproof.locations import user_path
from logitproof.results.findings import Finding

_Name = str | PathLike[str]


class Result(Protocol):
    """Every check returns one of these. Any other attribute of it is private."""

    @property
    def headline(self) -> str: ...

    @property
    def verdict(self) -> Literal["pass", "fail", "inconclusive"] | None:
        """It is None for a check that makes something instead of judging it."""

    @property
    def findings(self) -> list[Finding]: ...

    @property
    def warnings(self) -> list[Finding]:
        """Lists the true differences that do not make the model wrong here, and the findings that `allow` names."""

    @property
    def exit_code(self) -> int:
        """The command would exit with this. It alone follows `strict` and `allow="inconclusive"`."""

    @property
    def not_checked(self) -> list[str]: ...

    @property
    def metrics(self) -> dict[str, float]: ...

    def as_dict(self) -> dict[str, Any]:
        """Returns what the command prints with `--json`."""


def verify(
    model: _Name,
    *,
    source: _Name | None = None,
    engine: _Name = "llamacpp",
    cache_type: str | None = None,
    prompts: _Name | None = None,
    max_tokens: int | None = None,
    allow: str | Iterable[str] = (),
    strict: bool = False,
    reference: str = "auto",
    headers_only: bool = False,
    device: str = "cpu",
    markdown: _Name | None = None,
    folder: _Name | None = None,
) -> Result:
    """Checks the file against `source`, a checkpoint or another GGUF, and `engine` against the reference.

    `engine` is a backend's name, a trace file, a server's address, or "none". `cache_type` states its KV cache,
    such as "q8_0". Findings of the causes in `allow` become warnings. With `reference="transformers"`, a family that
    has built-in steps is judged like one that has none. With `headers_only`, no weights are read and nothing passes.

    A folder or a Hub repository of GGUF files is checked file by file; see `as_dict()["files"]`. Its table goes to
    `markdown`.
    """
    return _run("verify", locals())


def kit(folder: _Name, *, models: str | Iterable[str] = ()) -> Result:
    """Writes small models for `conform` into a new or empty folder: all of them, or those that match `models`."""
    from logitproof.contract.kit.writing import write_kit

    return write_kit(user_path(fspath(folder)), [models] if isinstance(models, str) else list(models))


def conform(
    kit: _Name,
    *,
    engine: _Name | None = None,
    command: str | None = None,
    cache_type: str | None = None,
    types: str | Iterable[str] = (),
    models: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    allow: str | Iterable[str] = (),
    timeout: float | None = None,
    label: str | None = None,
    junit: _Name | None = None,
    folder: _Name | None = None,
) -> Result:
    """Judges `engine`, or the one that `command` runs, on a kit's models; see `as_dict()["models"]`.

    With neither, the engine is llama.cpp.
    """
    return _run("conform", locals())


def convert(source: _Name, out: _Name, *, type: str = "f32", folder: _Name | None = None) -> Result:
    """Writes a checkpoint as a GGUF file."""
    return _run("convert", locals(), model="source")


def quality(
    files: _Name | Iterable[_Name],
    *,
    source: _Name,
    text: _Name | None = None,
    context: int | None = None,
    chunks: int | None = None,
    markdown: _Name | None = None,
    max_kl: float | None = None,
    weights_only: bool = False,
    device: str = "cpu",
    folder: _Name | None = None,
) -> Result:
    """Measures GGUF files against their source; see `as_dict()["files"]`. It has a verdict only with `max_kl`."""
    return _run("quality", locals(), model="source")


def repair(
    file: _Name,
    out: _Name,
    *,
    source: _Name,
    imatrix: _Name | None = None,
    keep: str | Iterable[str] = (),
    folder: _Name | None = None,
) -> Result:
    """Writes a copy of `file` in which all that `source` can mend is mended. The verdict is that of the copy.

    Differences of the causes in `keep` are left as they are.
    """
    return _run("repair", locals(), model="file")


def quantize(
    source: _Name,
    out: _Name,
    *,
    size: str | int | None = None,
    like: str | None = None,
    text: _Name | None = None,
    chunks: int | None = None,
    imatrix: _Name | None = None,
    save_imatrix: _Name | None = None,
    recipe: _Name | None = None,
    device: str = "cpu",
    memory: str | int | None = None,
    folder: _Name | None = None,
) -> Result:
    """Writes a GGUF of at most `size`, or of the size of the preset `like`, with the types that cost least KL."""
    return _run("quantize", locals(), model="source")


def trace(
    model: _Name,
    out: _Name,
    *,
    backend: str = "numpy",
    prompts: _Name | None = None,
    index: int = 0,
    taps: str | Sequence[str] = "*",
    source: _Name | None = None,
    max_tokens: int | None = None,
    folder: _Name | None = None,
) -> Result:
    """Writes the taps of one prompt to a `.safetensors` or `.npz` file. `source` is as for `ablate`."""
    return _run("trace", locals())


def ablate(
    model: _Name,
    *,
    components: str | Sequence[str] = ("layer", "attn", "ffn"),
    top: int | None = None,
    greedy: int | None = None,
    prompts: _Name | None = None,
    ablation: str = "zero",
    positions: str | None = None,
    device: str = "cpu",
    tf32: bool = False,
    memory: str | int | None = None,
    source: _Name | None = None,
    max_tokens: int | None = None,
    folder: _Name | None = None,
) -> Result:
    """Ablates each component alone; see `as_dict()["components"]`.

    `source` lends its tokenizer. A GGUF of no native family needs it, and is then run on the file's own weights.
    """
    return _run("ablate", locals())


def calibrate(
    model: _Name,
    out: _Name,
    *,
    positive: _Name,
    negative: _Name,
    layer: int | None = None,
    strength: float | None = None,
    site: str | None = None,
    hook: str | None = None,
    mode: str = "add",
    method: str = "mean",
    per_stream: bool = False,
    source: _Name | None = None,
    max_tokens: int | None = None,
    new_tokens: int | None = None,
    device: str = "cpu",
    folder: _Name | None = None,
) -> Result:
    """Writes a steering vector to `out`, if the verdict is a pass. `source` is as for `ablate`."""
    return _run("calibrate", locals())


def _run(check: str, arguments: dict[str, Any], model: str = "model") -> Result:
    """Runs a check on a function's arguments, which are named as its settings are. `model` names the model's."""
    renamed = {model: "path", "backend": "engine"}
    given = {renamed.get(key, key): value for key, value in arguments.items() if key != "folder"}
    table = given.pop("markdown") if check == "verify" else None
    settings = settings_for(check, given)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(arguments["folder"] or scratch)
        if check == "verify" and (release := open_release(settings, table and fspath(table))):
            return perform_release(release, folder)
        return perform(settings, folder)
