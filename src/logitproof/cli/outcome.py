"""Runs one job, logs and prints it, and turns whatever happens into an exit code."""

import shutil
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path

from logitproof.checks.settings import Settings
from logitproof.errors import LogitproofError
from logitproof.evidence.runs import perform
from logitproof.evidence.store import log_folder
from logitproof.formats.files import replacing, to_json
from logitproof.locations import workspace
from logitproof.report.terminal import printable, render

FAILED, BAD_INPUT, INCONCLUSIVE = 1, 2, 3
# Python's own code for an uncaught exception is 1, which would read as a verdict.
OUR_BUG = 70
_VERDICT_CODES = {None: 0, "pass": 0, "fail": FAILED, "inconclusive": INCONCLUSIVE}


def run_and_report(settings: Settings, as_json: bool = False) -> int:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        result = perform(settings, Path(folder))
        run_id = log_folder(workspace(), Path(folder))
    report = result.as_dict() | {"run_id": run_id, "replayed": False}
    if as_json:
        print(to_json(report))
    else:
        print(f"{render(result, min(shutil.get_terminal_size((100, 24)).columns, 100))}\n\nrun {run_id}")
    if settings.receipt is None:
        return _VERDICT_CODES[result.verdict]
    # DVC stops at a stage that fails, so the verdict is left for the last stage to judge.
    receipt = {key: report.get(key) for key in ("run_id", "verdict", "headline", "metrics")}
    with replacing(Path(settings.receipt)) as scratch:
        scratch.write_text(to_json(receipt, indent=2) + "\n", encoding="utf-8")
    return 0


def exit_code_of(job: Callable[[], int], as_json: bool = False) -> int:
    try:
        return job()
    except LogitproofError as error:
        message, code = str(error), BAD_INPUT
    except OSError as error:
        message, code = f"{error.filename}: {error.strerror}" if error.filename else str(error), BAD_INPUT
    except MemoryError:
        message, code = "out of memory; try shorter prompts", BAD_INPUT
    except Exception as error:
        traceback.print_exc()
        message, code = f"this is a bug in logitproof: {error!r}", OUR_BUG
    print(f"error: {printable(message)}", file=sys.stderr)
    if as_json:
        print(to_json({"error": message}))
    return code


def gravest(codes: Iterable[int]) -> int:
    return max(codes, key=[0, INCONCLUSIVE, FAILED, BAD_INPUT, OUR_BUG].index, default=0)
