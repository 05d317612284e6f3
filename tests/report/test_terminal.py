from logitproof.report.terminal import render
from logitproof.results.findings import finding
from logitproof.results.result import CheckResult


def test_text_from_a_model_file_can_neither_steer_the_terminal_nor_forge_a_line():
    hostile = "\x1b[2J\u202e\nengine: pass; file: pass [bold]é"
    text = render(CheckResult("engine: fail", "fail", [finding("file", "unknown", hostile, "blk.3.q", 2)]))
    assert text.splitlines()[:-1] == [
        "engine: fail",
        "",
        "The file is wrong. Cause: unknown, first at tensor blk.3.q, token position 2.",
        r"  \x1b[2J\u202e\nengine: pass; file: pass [bold]é",
    ]
