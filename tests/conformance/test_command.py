import json
import shlex
import sys
from pathlib import Path

import psutil
import pytest

from logitproof.conformance.command import command_words, written_trace
from logitproof.errors import EngineError, InputError, LoadError


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("", "lacks {model}"),
        ("true {model} {trace}", "lacks {tokens}"),
        ("true '{model} {tokens} {trace}", "no closing quotation"),
        ("true {model} {tokens} > {trace}", "without a shell, so > does nothing"),
        ("true {model} {tokens} {trace} && true", "without a shell, so && does nothing"),
        ("no-such-engine {model} {tokens} {trace}", "no program 'no-such-engine'"),
        ("DEV=CPU true {model} {tokens} {trace}", "start the command with env"),
    ],
)
def test_a_command_that_cannot_work_is_refused(line, problem):
    with pytest.raises(InputError) as raised:
        command_words(line)
    assert problem in str(raised.value)


def test_paths_and_other_words_reach_the_program_as_they_are(tmp_path):
    model, code = (
        tmp_path / "a b; $(x) {trace}.gguf",
        "import sys, json; json.dump(sys.argv[1:], open(sys.argv[3], 'w'))",
    )
    line = shlex.join([sys.executable, "-c", code]) + " {model} --ids={tokens} {trace} $HOME {other}"
    trace = written_trace(line, model, tmp_path / "ids", tmp_path, 60)
    assert json.loads(trace.read_text()) == [str(model), f"--ids={tmp_path}/ids", str(trace), "$HOME", "{other}"]


@pytest.mark.parametrize(
    ("code", "kind", "message"),
    [
        ("print('loading\\nno such family', file=sys.stderr); sys.exit(77)", LoadError, "^no such family$"),
        ("open(trace, 'w'); 1 / 0", EngineError, "exit code 1. It last said: ZeroDivisionError"),
        ("os.kill(os.getpid(), 9)", EngineError, "crashed with SIGKILL"),
        ("input()", EngineError, "EOFError"),
        ("print('done')", EngineError, "without writing a trace. It last said: done"),
    ],
)
def test_only_one_exit_code_is_a_refusal(script, tmp_path, code, kind, message):
    with pytest.raises(EngineError, match=message) as raised:
        written_trace(script(code), Path("model"), Path("tokens"), tmp_path, 60)
    assert type(raised.value) is kind


@pytest.mark.parametrize(("ending", "seconds"), [("", 60), ("import time; time.sleep(600)", 1)])
def test_no_process_is_left_behind(script, tmp_path, ending, seconds):
    code = (
        "from subprocess import Popen\n"
        "started = [Popen(['sleep', '600']), Popen(['sleep', '600'], start_new_session=True)]\n"
        f"print(os.getpid(), *(each.pid for each in started), file=open(model, 'w'), flush=True)\n{ending}"
    )
    with pytest.raises(EngineError, match="did not end within 1 seconds" if ending else "without writing a trace"):
        written_trace(script(code), pids := tmp_path / "pids", Path("tokens"), tmp_path, seconds)
    processes = [each for each in psutil.process_iter() if str(each.pid) in pids.read_text().split()]
    _, left = psutil.wait_procs([each for each in processes if each.status() != psutil.STATUS_ZOMBIE], timeout=3)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in left)
