"""A result as plain text."""

import textwrap

from logitproof.report.printable import printable, table
from logitproof.results.findings import Finding
from logitproof.results.result import CheckResult


def render(result: CheckResult, width: int = 100) -> str:
    def wrapped(text: str, first: str = "", rest: str = "  ") -> str:
        return textwrap.fill(
            printable(text),
            width,
            initial_indent=first,
            subsequent_indent=rest,
            break_on_hyphens=False,
            break_long_words=False,
        )

    paragraphs = [printable(result.headline)]
    for prefix, found in [
        *(("", each) for each in result.findings),
        *(("warning, ", each) for each in result.warnings),
    ]:
        cost = "" if found.kl is None else f"Cost: KL {found.kl:.2g}. "
        lines = [prefix + _title(found), wrapped(found.detail, "  "), wrapped(cost + found.remedy, "  ")]
        paragraphs.append("\n".join(lines))
    if result.table:
        paragraphs.append(table(result.table))
    if result.summary:
        paragraphs.append("\n".join(wrapped(line) for line in result.summary))
    if result.not_checked:
        paragraphs.append("\n".join(["Not checked:", *(wrapped(line, "- ") for line in result.not_checked)]))
    return "\n\n".join(paragraphs)


def _title(found: Finding) -> str:
    place = f", first at {found.tap}" if found.tap else ""
    position = "" if found.position is None else f", position {found.position}"
    return f"blame: {found.blame}. Cause: {found.cause}{place}{position}."
