"""The judgement of `verify` as an assertion, for an engine's own tests."""

import json
import tempfile
from collections.abc import Callable, Iterable
from os import fspath
from pathlib import Path

from logitproof.api.checks import Result, _Name, verify
from logitproof.api.models import checked_token_ids
from logitproof.api.recording import record
from logitproof.conformance.kit import beside, path_of, read_index
from logitproof.conformance.settings import TYPES
from logitproof.engines.module_watching import is_module
from logitproof.engines.registry import engine_choice
from logitproof.errors import InputError, suggestion
from logitproof.formats.traces import read_trace
from logitproof.locations import user_path
from logitproof.report.terminal import render
from logitproof.results.result import CheckResult

TraceWriter = Callable[[Path, list[int], Path], object]


def kit_models(folder: _Name, *, type: str = "f32") -> list[Path]:
    """Lists a kit's models as "checkpoint" folders, or as GGUF files of one type. It raises if there is no kit."""
    if type not in TYPES:
        raise InputError(f"a kit has no type {type!r}; {suggestion(type, TYPES)}")
    kit = user_path(fspath(folder))
    return [path_of(kit, each.name, type) for each in read_index(kit).models]


def assert_conforms(
    model: _Name,
    engine: _Name | TraceWriter = "llamacpp",
    *,
    source: _Name | None = None,
    token_ids: Iterable[int] | None = None,
    prompts: _Name | None = None,
    cache_type: str | None = None,
    allow: str | Iterable[str] = (),
    folder: _Name | None = None,
) -> Result:
    """Raises AssertionError with the findings unless `verify` passes the engine. Inconclusive is no pass.

    `engine` is anything that `verify` takes, a PyTorch or MLX model to record, or a function that is called with the
    model's path, the token ids and the path of the trace to write. A kit's model brings its own `source`, `token_ids`
    and `prompts`.
    """
    __tracebackhide__ = True
    path, ids = user_path(fspath(model)), None if token_ids is None else checked_token_ids(token_ids)
    if ids is not None and not callable(engine):
        raise InputError("`token_ids` are for a function or a model to record; give any other engine `prompts`")
    if of_kit := beside(path):
        source, is_trace = source or of_kit[0], callable(engine) or engine_choice(fspath(engine))[0] == "recorded"
        # Beside a trace, prompts only serve to compare the file with its source.
        prompts = prompts or (of_kit[2] if source or not is_trace else None)
        ids = json.loads(of_kit[1].read_bytes()) if ids is None else ids
    with tempfile.TemporaryDirectory() as scratch:
        if callable(engine):
            engine = _traced(engine, path, ids, Path(scratch, "trace.npz"))
        result = verify(
            model, source=source, engine=engine, prompts=prompts, cache_type=cache_type, allow=allow, folder=folder
        )
    assert isinstance(result, CheckResult)
    if result.verdict != "pass" or result.details["legs"]["engine"] != "pass":
        raise AssertionError(f"{path.name}: {render(result)}")
    return result


def _traced(engine: TraceWriter, model: Path, token_ids: list[int] | None, trace: Path) -> Path:
    if token_ids is None:
        raise InputError(f"{model} is no kit's model, so the engine needs `token_ids` to run")
    if is_module(engine):
        return record(engine, token_ids, trace)
    engine(model, list(token_ids), trace)
    if not trace.is_file():
        raise AssertionError(f"{model.name}: the engine wrote no trace to the path that it was given")
    if read_trace(trace).token_ids != token_ids:
        raise AssertionError(f"{model.name}: the engine's trace is of other tokens than it was given")
    return trace
