"""The result of `conform` as JUnit XML, with a test case for each file that the engine was given."""

from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from logitproof.report.printable import printable
from logitproof.results.result import CheckResult

_ELEMENTS = {"fail": "failure", "inconclusive": "error", "unsupported": "skipped"}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(result: CheckResult) -> str:
    suite = SubElement(root := Element("testsuites"), "testsuite", name=printable(result.details["engine"]))
    for model in result.details["models"]:
        for file in model["files"]:
            _add_case(suite, model["name"], file)
    # A run that skipped everything must not look green.
    if result.verdict == "inconclusive" and suite.find("*/error") is None:
        _add_case(suite, "kit", {"type": "any", "verdict": "inconclusive", "reason": result.inconclusive_because})
    counts = {"tests": len(suite)} | {key: len(suite.findall(f"*/{tag}")) for key, tag in _COUNTS.items()}
    for element in (root, suite):
        element.attrib |= {key: str(count) for key, count in counts.items()}
    indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + tostring(root, encoding="unicode")


def _add_case(suite: Element, model: str, file: dict[str, Any]) -> None:
    """XML cannot hold control characters even as references, so all text is made printable."""
    case = SubElement(suite, "testcase", classname=model, name=f"{model} as {file['type']}")
    if tag := _ELEMENTS.get(file["verdict"]):
        findings = file.get("findings", ())
        message = ", ".join(each["cause"] for each in findings) or file["reason"] or file["verdict"]
        lines = (f"{each['cause']}: {each['detail']} What to do: {each['remedy']}" for each in findings)
        SubElement(case, tag, message=printable(message)).text = "\n".join(map(printable, lines))
