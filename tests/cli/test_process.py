import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from logitproof.cli import outcome
from logitproof.model.stores import find_models
from tests.tiny import LOGITPROOF, edit_json, rewrite_gguf, write_checkpoint


@pytest.mark.slow
@pytest.mark.parametrize(("keys", "code"), [({}, 0), ({"llama.rope.freq_base": 1e4}, 1)])
def test_a_closed_pipe_leaves_the_verdicts_exit_code(tmp_path, checkpoint, converted, ids_file, keys, code):
    reading, writing = os.pipe()
    os.close(reading)
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", keys)
    command = [LOGITPROOF, "verify", path, "--source", checkpoint, "--engine", "none", "--prompts", ids_file]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (code, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="it writes to /dev/full")
def test_output_that_finds_no_room_is_an_error(converted):
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        done = subprocess.run([LOGITPROOF, "inspect", converted(), "--json"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (2, b"error: the output: No space left on device\n")


def stopped_while_converting(checkpoint, out, number):
    command = [LOGITPROOF, "convert", checkpoint, "--out", out, "--type", "q4_0", "--no-replay"]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not any(out.parent.glob("*/*/*.exact")):
            time.sleep(0.005)
        time.sleep(0.05)
        process.send_signal(number)
    return process.returncode


def test_sigterm_leaves_no_scratch_file(tmp_path, checkpoint):
    assert stopped_while_converting(checkpoint, tmp_path / "m.gguf", signal.SIGTERM) == 143
    assert list(tmp_path.iterdir()) == []


def test_what_a_killed_command_left_is_no_model_and_goes_with_the_next_write(report, tmp_path, checkpoint, converted):
    stopped_while_converting(checkpoint, tmp_path / "m.gguf", signal.SIGKILL)
    (scratch,) = tmp_path.iterdir()
    rewrite_gguf(converted(), scratch / "whole.gguf")
    assert find_models([tmp_path]) == []
    report("convert", checkpoint, "--out", tmp_path / "m.gguf", "--no-replay")
    assert list(tmp_path.iterdir()) == [tmp_path / "m.gguf"]


@pytest.mark.slow
def test_transformers_does_not_quote_a_config_on_the_terminal(tmp_path, ids_file):
    source = write_checkpoint(tmp_path / "m")
    edit_json(source / "config.json", rope_scaling={"rope_type": "default", "\x1b[2J": 1}, use_return_dict="\x1b[2J")
    loading = "import sys, transformers; transformers.AutoConfig.from_pretrained(sys.argv[1])"
    plain = {name: value for name, value in os.environ.items() if not name.endswith("_VERBOSITY")}
    assert b"\x1b[2J" in subprocess.run([sys.executable, "-c", loading, source], capture_output=True, env=plain).stderr
    command = [LOGITPROOF, "verify", source, "--engine", "transformers", "--prompts", ids_file, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=plain)
    assert json.loads(done.stdout)
    assert [line for line in done.stderr.splitlines() if not line.startswith(("error: ", "Running prompts"))] == []
    assert "\x1b" not in done.stderr


def test_a_warning_of_numpy_is_not_shown(cli, monkeypatch, recwarn, converted):
    monkeypatch.setattr(outcome, "run_logged", lambda settings: None)
    monkeypatch.setattr(outcome, "show", lambda *_, **__: int(np.isinf(np.float32(3e38) * 10)))
    assert (cli("verify", converted()).exit_code, len(recwarn)) == (1, 0)
