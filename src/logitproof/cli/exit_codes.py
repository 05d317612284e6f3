"""Turns whatever happens in a job into an exit code and, for an error, one line."""

import sys
import traceback
from collections.abc import Callable, Iterable

from logitproof.errors import LogitproofError, message_of
from logitproof.formats.files import to_json
from logitproof.report.printable import printable

FAILED, BAD_INPUT, INCONCLUSIVE = 1, 2, 3
# Python's own code for an uncaught exception is 1, which would read as a verdict.
OUR_BUG = 70


def exit_code_of(job: Callable[[], int], as_json: bool = False) -> int:
    try:
        return job()
    except (LogitproofError, OSError) as error:
        message, code = message_of(error), BAD_INPUT
    except MemoryError:
        message, code = "out of memory; try shorter prompts", BAD_INPUT
    except Exception as error:
        print(*map(printable, traceback.format_exc().splitlines()), sep="\n", file=sys.stderr)
        message, code = f"this is a bug in logitproof: {error!r}", OUR_BUG
    print(f"error: {printable(message)}", file=sys.stderr)
    if as_json:
        print(to_json({"error": message}))
    return code


def gravest(codes: Iterable[int]) -> int:
    return max(codes, key=[0, INCONCLUSIVE, FAILED, BAD_INPUT, OUR_BUG].index, default=0)
