"""Runs one job, logs it and prints it."""

import shutil
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from logitproof.checks.result import Result
from logitproof.checks.settings import OwnCheck, Settings
from logitproof.cli.exit_codes import VERDICT_CODES
from logitproof.evidence.runs import perform
from logitproof.evidence.store import log_folder
from logitproof.formats.files import to_json, write_json
from logitproof.locations import workspace
from logitproof.report.terminal import render


def logged(fill: Callable[[Path], Result]) -> tuple[Result, str]:
    """`fill` writes a result's folder. Returns the result and its run's id."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        result = fill(Path(folder))
        return result, log_folder(workspace(), Path(folder))


def run_logged(settings: Settings) -> tuple[Result, str]:
    if isinstance(settings.check, OwnCheck):
        from logitproof.contract.dispatch import run_contract_check

        return logged(partial(perform, settings, check=run_contract_check))
    return logged(partial(perform, settings))


def show(result: Result, run_id: str, as_json: bool = False) -> int:
    """Prints the result and returns its exit code."""
    if as_json:
        print(to_json(_report(result, run_id)))
    else:
        print(f"{render(result, min(shutil.get_terminal_size((100, 24)).columns, 100))}\n\nrun {run_id}")
    return VERDICT_CODES[result.verdict]


def run_and_report(settings: Settings, as_json: bool = False) -> int:
    result, run_id = run_logged(settings)
    code = show(result, run_id, as_json)
    if settings.receipt is None:
        return code
    # DVC stops at a stage that fails, so the verdict is left for the last stage to judge.
    report = _report(result, run_id)
    write_json(Path(settings.receipt), {key: report.get(key) for key in ("run_id", "verdict", "headline", "metrics")})
    return 0


def _report(result: Result, run_id: str) -> dict[str, Any]:
    return result.as_dict() | {"run_id": run_id, "replayed": False}
