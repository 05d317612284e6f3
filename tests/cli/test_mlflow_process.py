"""The second process is only started where PyTorch is not yet imported, so these tests start a Python of their own."""

import subprocess
import sys

import pytest

from logitproof import api
from logitproof.engines.cores import usable_cores
from logitproof.evidence.database import may_have_key
from logitproof.evidence.store import Store

CALLS = """
import os, signal, sys
from pathlib import Path
import psutil, pytest
from logitproof.cli.mlflow_process import mlflow_process
from logitproof.errors import InputError
from logitproof.evidence.store import Store

with mlflow_process() as call:
    child = call(os.getpid)
    assert call(Store(Path(sys.argv[1])).withdrawn_inputs, sys.argv[2]) == []
    with pytest.raises(InputError, match="there is no run"):
        call(Store(Path(sys.argv[1])).run, "abcdef")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        call(divmod, 1, 0)
    with pytest.raises(InputError, match="was stopped"):
        call(os.kill, child, signal.SIGKILL)
assert child != os.getpid() and "mlflow" not in sys.modules
with pytest.raises(KeyboardInterrupt), mlflow_process() as call:
    raise KeyboardInterrupt
assert psutil.Process().children() == []
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or usable_cores() < 2, reason="no second process is started here")
def test_results_and_errors_come_back_and_no_process_is_left(tmp_path, home, checkpoint):
    api.convert(checkpoint, tmp_path / "m.gguf", folder=tmp_path / "result")
    run_id = Store(home).log(tmp_path / "result")
    done = subprocess.run([sys.executable, "-c", CALLS, home, run_id], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_only_a_readable_store_without_the_key_spares_the_look_up(tmp_path, monkeypatch, home, checkpoint):
    api.convert(checkpoint, tmp_path / "m.gguf", folder=tmp_path / "result")
    key = (store := Store(home)).run(store.log(tmp_path / "result")).data.tags["key"]
    assert (may_have_key(home, key), may_have_key(home, "0" * 64)) == (True, False)
    assert may_have_key(tmp_path, "0" * 64)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/other.db")
    assert may_have_key(home, "0" * 64)
