"""A result's table and summary as Markdown, for a model card."""

import re

from logitproof.report.printable import printable
from logitproof.results.result import CheckResult

# An underscore within a word, as in Q4_K_M, is no emphasis.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def render_markdown(result: CheckResult) -> str:
    head, *rows = ([_as_text(cell) for cell in row] for row in result.table)
    lines = [f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows)]
    return "\n\n".join(["\n".join(lines), *map(_as_text, result.summary)])


def _as_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))
