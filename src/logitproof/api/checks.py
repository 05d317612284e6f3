"""The checks as functions. Each takes `folder`, a new or empty one to fill with the result and its manifest."""

import tempfile
from collections.abc import Iterable, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal, Protocol

from logitproof.engines.registry import engine_choice
from logitproof.evidence.runs import perform
from logitproof.evidence.settings import Settings
from logitproof.formats.conf import read_conf
from logitproof.formats.validation import validated
from logitproof.results.findings import Finding

_Name = str | PathLike[str]


class Result(Protocol):
    """What a check returns. Any other attribute of it is private."""

    @property
    def headline(self) -> str: ...

    @property
    def verdict(self) -> Literal["pass", "fail", "inconclusive"] | None:
        """None for a check that makes something instead of judging it."""

    @property
    def findings(self) -> list[Finding]: ...

    @property
    def warnings(self) -> list[Finding]:
        """True differences that do not make the model wrong here, and findings that `allow` names."""

    @property
    def exit_code(self) -> int:
        """What the command would exit with. Only this follows `strict` and `allow="inconclusive"`."""

    @property
    def not_checked(self) -> list[str]: ...

    @property
    def metrics(self) -> dict[str, float]: ...

    def as_dict(self) -> dict[str, Any]:
        """The keys of the command's `--json`."""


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
    device: str = "cpu",
    folder: _Name | None = None,
) -> Result:
    """Checks the file against `source`, a checkpoint or another GGUF, and `engine` against the reference.

    `engine` is a backend's name, a trace file, a llama-server's address, or "none". `cache_type` states its KV cache,
    such as "q8_0". Findings of the causes in `allow` become warnings.
    """
    allowed = [allow] if isinstance(allow, str) else list(allow)
    options = {"prompts": prompts, "max_tokens": max_tokens, "allow": allowed, "strict": strict, "device": device}
    return _run("verify", fspath(engine), {"path": model, "source": source}, options, folder, cache_type)


def convert(source: _Name, out: _Name, *, type: str = "f32", folder: _Name | None = None) -> Result:
    """Writes a checkpoint as a GGUF file."""
    return _run("convert", "none", {"path": source, "type": type}, {"out": out}, folder)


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
    names = [fspath(each) for each in ([files] if isinstance(files, str | PathLike) else files)]
    options = {"files": names, "text": text, "context": context, "chunks": chunks, "markdown": markdown}
    rest = {"max_kl": max_kl, "weights_only": weights_only, "device": device}
    return _run("quality", "none", {"path": source}, {**options, **rest}, folder)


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
    options = {"out": out, "imatrix": imatrix, "keep": [keep] if isinstance(keep, str) else list(keep)}
    return _run("repair", "none", {"path": file, "source": source}, options, folder)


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
    target = {"out": out, "size": size, "like": like, "text": text, "chunks": chunks, "imatrix": imatrix}
    rest = {"save_imatrix": save_imatrix, "recipe": recipe, "device": device, "memory": memory}
    return _run("quantize", "none", {"path": source}, {**target, **rest}, folder)


def trace(
    model: _Name,
    out: _Name,
    *,
    backend: str = "numpy",
    prompts: _Name | None = None,
    index: int = 0,
    taps: str | Sequence[str] = "*",
    max_tokens: int | None = None,
    folder: _Name | None = None,
) -> Result:
    """Writes the taps of one prompt to a `.safetensors` or `.npz` file."""
    chosen = [taps] if isinstance(taps, str) else taps
    options = {"out": out, "prompts": prompts, "index": index, "taps": chosen, "max_tokens": max_tokens}
    return _run("trace", backend, {"path": model}, options, folder)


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
    """Ablates each component alone; see `as_dict()["components"]`. `source` only lends its tokenizer."""
    options = {"components": components, "prompts": prompts, "ablation": ablation, "max_tokens": max_tokens}
    rest = {"top": top, "greedy": greedy, "positions": positions, "device": device, "tf32": tf32, "memory": memory}
    return _run("ablate", "none", {"path": model, "source": source}, options | rest, folder)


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
    device: str = "cpu",
    folder: _Name | None = None,
) -> Result:
    """Writes a steering vector to `out`, if the verdict is a pass. `source` only lends its tokenizer."""
    files = {"positive": positive, "negative": negative, "out": out}
    recipe = {"layer": layer, "strength": strength, "site": site, "hook": hook, "mode": mode, "method": method}
    rest = {"per_stream": per_stream, "max_tokens": max_tokens, "device": device}
    return _run("calibrate", "none", {"path": model, "source": source}, files | recipe | rest, folder)


def _run(
    check: str,
    backend: str,
    model: dict[str, Any],
    options: dict[str, Any],
    folder: _Name | None,
    cache_type: str | None = None,
) -> Result:
    def given(values: dict[str, Any]) -> dict[str, Any]:
        named = {key: fspath(value) if isinstance(value, PathLike) else value for key, value in values.items()}
        return {key: value for key, value in named.items() if value is not None}

    backend, located = engine_choice(backend, cache_type)
    config = {
        "model": read_conf("model", "local") | given(model),
        "backend": read_conf("backend", backend) | located,
        "check": read_conf("check", check) | given(options),
    }
    settings = validated(Settings, config, "arguments")
    with tempfile.TemporaryDirectory() as scratch:
        return perform(settings, Path(folder or scratch))
