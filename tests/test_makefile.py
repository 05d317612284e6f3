import subprocess
import sys

import pytest

from logitproof.locations import CHECKOUT


@pytest.mark.parametrize(("absent", "message"), [("PYTHON", "Python 3.11"), ("CXX", "C++ compiler")])
def test_a_missing_prerequisite_is_named_before_anything_is_installed(tmp_path, absent, message):
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).touch()
    command = ["make", "-f", CHECKOUT / "Makefile", "evidence", f"PYTHON={sys.executable}", f"{absent}=absent"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode != 0
    assert message in done.stderr
    assert not (tmp_path / ".venv").exists()
