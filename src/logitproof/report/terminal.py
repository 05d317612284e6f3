"""A result as plain text."""

import textwrap

from logitproof.report.printable import printable, table
from logitproof.results.findings import Finding
from logitproof.results.result import CheckResult

INCONCLUSIVE = "The result is inconclusive, because this could not be checked:"
_MORE = "Add --verbose to see what was compared, and what was not checked."


def render(result: CheckResult, width: int = 100, verbose: bool = True) -> str:
    def wrapped(text: str, first: str = "", rest: str = "  ") -> str:
        return textwrap.fill(
            printable(text),
            width,
            initial_indent=first,
            subsequent_indent=rest,
            break_on_hyphens=False,
            break_long_words=False,
        )

    def described(found: Finding, is_warning: bool) -> str:
        cost = "" if found.kl is None else f" Cost: a mean KL of {found.kl:.2g}."
        lines = (found.detail + cost, f"What to do: {found.remedy}")
        return "\n".join([title_of(found, is_warning), *(wrapped(line, "  ") for line in lines)])

    paragraphs = [printable(result.headline)]
    if result.inconclusive_because:
        paragraphs.append(f"{INCONCLUSIVE}\n{wrapped(result.inconclusive_because, '  ')}")
    paragraphs += [described(each, is_warning=False) for each in result.findings]
    paragraphs += [described(each, is_warning=True) for each in result.warnings]
    if result.table:
        paragraphs.append(table(result.table))
    if verbose or result.overview is None:
        paragraphs.append("\n".join(map(wrapped, result.summary)))
        if result.not_checked:
            paragraphs.append("\n".join(["Not checked:", *(wrapped(line, "- ") for line in result.not_checked)]))
    else:
        paragraphs.append("\n".join(map(wrapped, [*result.overview, _MORE])))
    return "\n\n".join(filter(None, paragraphs))


def title_of(found: Finding, is_warning: bool) -> str:
    start = f"Warning about the {found.blame}" if is_warning else f"The {found.blame} is wrong"
    place = f", first at tensor {found.tap}" if found.tap else ""
    position = "" if found.position is None else f", token position {found.position}"
    return f"{start}. Cause: {found.cause}{place}{position}."
