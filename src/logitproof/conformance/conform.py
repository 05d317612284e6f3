"""Has `verify` judge an engine on each model of a kit."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from logitproof.conformance.kit import PROMPTS_FILE, KitModel, path_of, tokens_of
from logitproof.conformance.processes import in_processes
from logitproof.conformance.settings import CHECKPOINT, ConformSettings
from logitproof.conformance.table import FileOutcome, ModelOutcome, conformance_result
from logitproof.conformance.under_test import EngineUnderTest, open_engine
from logitproof.engines.registry import BackendSettings
from logitproof.errors import EngineError, InputError, LoadError, LogitproofError
from logitproof.model.opening import open_subject
from logitproof.progress import progress_bar
from logitproof.results.findings import finding
from logitproof.results.result import CheckResult
from logitproof.verify.settings import VerifySettings
from logitproof.verify.verify import verify

_AFTER_A_CRASH = "Run the engine on this file by itself, and find out why it stops."


def conform(
    folder: Path, models: Sequence[KitModel], backend: BackendSettings, settings: ConformSettings
) -> CheckResult:
    engine = open_engine(backend, settings)
    types = settings.types or engine.usual_types
    if backend.name == "recorded" and len(models) * len(types) > 1:
        raise InputError("a trace shows one model; choose it with --model and --type, or give a --command instead")
    judge = partial(_judged_model, folder, types, engine)
    with ExitStack() as stack:
        in_order = stack.enter_context(in_processes(judge, models)) if engine.runs_side_by_side else map(judge, models)
        advance, outcomes = stack.enter_context(progress_bar("Judging the kit's models", len(models))), []
        for outcome in in_order:
            outcomes.append(outcome)
            advance(1)
    return conformance_result(settings.label or engine.title, types, outcomes)


def _judged_model(folder: Path, types: Sequence[str], engine: EngineUnderTest, model: KitModel) -> ModelOutcome:
    files: list[FileOutcome] = []
    for type_name in types:
        files.append(_judged(folder, model.name, type_name, engine))
        # Rounding would only blur a fault that has already shown.
        if files[-1].verdict == "fail":
            break
    return ModelOutcome(model, files)


def _judged(folder: Path, name: str, type_name: str, engine: EngineUnderTest) -> FileOutcome:
    path, source = path_of(folder, name, type_name), None if type_name == CHECKPOINT else folder / name
    try:
        with engine.given(path, tokens_of(folder, name)) as backend:
            # A trace brings its own tokens.
            prompts = None if backend.name == "recorded" and not source else str(folder / PROMPTS_FILE)
            subject = open_subject(name, path, source, "native")
            result = verify(subject, backend, VerifySettings(prompts=prompts, allow=engine.settings.allow))
    except LoadError as error:
        return FileOutcome(type_name, "unsupported", reason=_without(folder, error))
    except EngineError as error:
        detail = _without(folder, error).rstrip(".")
        crash = finding("engine", "unknown", f"The engine stopped: {detail}.", remedy=_AFTER_A_CRASH)
        return FileOutcome(type_name, "fail", [crash])
    except LogitproofError as error:
        # The other models' results are still worth having.
        return FileOutcome(type_name, "inconclusive", reason=_without(folder, error))
    assert result.verdict
    verdict, reason = result.verdict, result.inconclusive_because
    if verdict == "pass" and (parts := result.details.get("not_reached")):
        reason = f"Not reached: {' and '.join(parts)}."
    return FileOutcome(type_name, verdict, result.findings, result.warnings, reason)


def _without(folder: Path, error: Exception) -> str:
    """Returns the message without the kit's folder, since a result may be replayed for a kit in another place."""
    return str(error).replace(f"{folder}/", "")
