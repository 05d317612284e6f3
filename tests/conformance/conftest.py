import shlex
import sys

import pytest


@pytest.fixture
def script(tmp_path):
    """Returns a command that runs Python code, which finds its arguments in `model`, `tokens` and `trace`."""

    def command(code):
        (path := tmp_path / "my engine.py").write_text(f"import os, sys\nmodel, tokens, trace = sys.argv[1:]\n{code}")
        return shlex.join([sys.executable, str(path)]) + " {model} {tokens} {trace}"

    return command
