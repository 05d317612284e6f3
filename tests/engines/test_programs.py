import os
import subprocess
import sys
import time

import psutil
import pytest

from logitproof.engines.programs import contained, fatal_signal, split_command

START = "import subprocess, sys; print(subprocess.Popen(['sleep', '600'], {}).pid, flush=True)"


@pytest.mark.parametrize(
    "script",
    [
        START.format("start_new_session=True"),
        START.format("env={}"),
        START.format("env={}, start_new_session=True") + "; import time; time.sleep(600)",
    ],
)
def test_no_process_outlives_the_block(tmp_path, script):
    with (log := tmp_path / "log").open("wb") as output:
        with contained([sys.executable, "-c", script], os.environ, output, output) as process:
            while not log.read_bytes().endswith(b"\n") or (process.poll() is None and "import time" not in script):
                time.sleep(0.01)
            started = psutil.Process(int(log.read_bytes()))
        psutil.wait_procs([started], timeout=1)
    assert not started.is_running() or started.status() == psutil.STATUS_ZOMBIE


def test_a_path_keeps_its_backslashes_on_windows(monkeypatch):
    assert split_command(r"a\ b 'c d' #e") == ["a b", "c d", "#e"]
    monkeypatch.setattr(psutil, "WINDOWS", True)
    assert split_command(r'"C:\Program Files\py.exe" tools\run.py') == [r"C:\Program Files\py.exe", r"tools\run.py"]


def test_a_crash_has_one_name_on_every_system():
    aborted = subprocess.run([sys.executable, "-c", "import os; os.abort()"]).returncode
    assert [fatal_signal(each) for each in (aborted, 0xC0000409, 0xC0000005, 1)] == ["SIGABRT"] * 2 + ["SIGSEGV", None]
