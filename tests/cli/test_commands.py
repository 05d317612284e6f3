import json
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.metadata import version

import pytest

from examples.leave_qk_in_source_order import leave_qk_in_source_order
from logitproof.cli import outcome
from logitproof.evidence.database import open_store
from logitproof.evidence.store import Store
from tests.tiny import LOGITPROOF, leave_room, rewrite_gguf, write_checkpoint


@pytest.mark.slow
def test_verify_prints_one_object_and_logs_the_run(home, checkpoint, converted, ids_file):
    command = [LOGITPROOF, "verify", converted(), "--source", checkpoint]
    done = subprocess.run([*command, "--prompts", ids_file, "--no-replay", "--json"], capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (0, "")
    assert (report["verdict"], report["findings"], report["replayed"]) == ("pass", [], False)

    client = open_store(home)
    run = client.get_run(report["run_id"])
    assert (run.info.status, run.data.tags["verdict"]) == ("FINISHED", "pass")
    assert run.data.params.items() >= {"backend.cache_type": "f32", "check.prompts": "ids.jsonl"}.items()
    assert run.data.metrics.items() >= report["metrics"].items()
    history = client.get_metric_history(report["run_id"], "engine.step_error")
    assert sorted((each.step, each.value) for each in history) == list(
        enumerate(report["layer_metrics"]["engine.step_error"])
    )
    assert len(history) == 2
    assert "manifest.json" in [each.path for each in client.list_artifacts(report["run_id"])]
    assert (home / "mlflow.db").samefile(home / "mlruns" / "mlflow.db")


def test_a_fault_exits_1_and_an_open_question_3(cli, tmp_path, checkpoint, converted, ids_file):
    leave_qk_in_source_order(converted("q8_0"), tmp_path / "m.gguf")
    done = cli("verify", tmp_path / "m.gguf", "--source", checkpoint, "--prompts", ids_file, "--json")
    (found,) = json.loads(done.stdout)["findings"]
    assert done.exit_code == 1
    assert list(found) == ["blame", "cause", "layer", "tap", "position", "detail", "remedy", "kl"]
    assert (found["blame"], found["cause"], found["layer"]) == ("file", "rope_pairing", 0)

    other = write_checkpoint(tmp_path / "m")
    (other / "tokenizer.json").rename(other / "vocab.json")
    done = cli("verify", converted(), "--source", other, "--prompts", ids_file)
    assert (done.exit_code, done.stdout.splitlines()[0]) == (3, "engine: pass; file: inconclusive; ran on llama.cpp")
    assert done.stdout.splitlines()[2] == "The result is inconclusive, because this could not be checked:"
    assert done.stdout.splitlines()[3].startswith("  The tokenizer, because the source's cannot be read. m: has vocab")


@pytest.mark.slow
def test_a_report_is_short_unless_it_is_verbose_and_a_replay_can_be_either(cli, checkpoint, converted, ids_file):
    command = ["verify", converted("q8_0"), "--source", checkpoint, "--prompts", ids_file]
    short, long = cli(*command, "--no-replay").stdout, cli(*command, "--verbose").stdout
    assert short.startswith("engine: pass; file: pass; ran on llama.cpp\n\nQuality: the file has a mean KL of ")
    assert [(part in short, part in long) for part in ("within tolerance", "Not checked:")] == [(False, True)] * 2
    assert cli(*command).stdout.splitlines()[:-1] == short.splitlines()[:-1]


def test_the_version_and_a_usage_error_as_json(cli):
    assert cli("--version").stdout == f"logitproof {version('logitproof')}\n"
    for arguments, message in ((["verify"], "Missing argument"), (["verfy"], "No such"), (["runs", "--x"], "No such")):
        done = cli(*arguments, "--json")
        assert (done.exit_code, message in json.loads(done.stdout)["error"]) == (2, True)


@pytest.mark.parametrize(
    "command",
    [
        "trace {gguf} --out {disk}/t.safetensors",
        "trace {gguf} --out {disk}/t.npz",
        "convert {checkpoint} --out {disk}/m.gguf",
        "convert {checkpoint} --out {disk}/m.gguf --type q4_0",
    ],
)
def test_a_full_disk_is_named_in_one_line(cli, small_disk, checkpoint, converted, command):
    leave_room(small_disk, 20_000)
    words = [word.format(gguf=converted(), checkpoint=checkpoint, disk=small_disk) for word in command.split()]
    done = cli(*words, "--no-replay")
    assert (done.exit_code, os.listdir(small_disk)) == (2, ["filler"])  # noqa: PTH208
    assert done.stderr == f"error: {words[3]}: its disk is full; free some space, or write it elsewhere\n"


def test_a_result_is_kept_when_its_page_finds_no_room(report, small_disk, converted, ids_file):
    leave_room(small_disk, 0)
    command = ["verify", converted(), "--prompts", ids_file, "--html", small_disk / "r.html"]
    first = report(*command, "--no-replay", code=2)
    assert (first["verdict"], "its disk is full" in first["error"]) == ("pass", True)
    (small_disk / "filler").unlink()
    assert report(*command)["run_id"] == first["run_id"]
    assert "engine: pass" in (small_disk / "r.html").read_text()


def test_bad_input_gives_one_line_and_exit_2(cli, tmp_path, converted):
    (tmp_path / "empty.txt").touch()
    mamba = rewrite_gguf(converted(), tmp_path / "m.gguf", {"general.architecture": "mamba\n\x1b[2J"})
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora" / "adapter_config.json").write_text("{}")
    next(write_checkpoint(tmp_path / "cut", shards=2).glob("model-00002*")).unlink()
    (write_checkpoint(tmp_path / "huge") / "config.json").write_bytes(b" " * (2**24 + 1))
    for arguments, message in (
        ([converted(), "--source", tmp_path / "lora"], "not the config of a PEFT adapter"),
        ([converted(), "--source", tmp_path / "cut"], "'model-00002-of-00002.safetensors' is not in the folder"),
        ([converted(), "--source", tmp_path / "huge"], "over the limit of 16 MiB"),
        ([converted(), "--html", converted()], "will not be overwritten"),
        ([converted(), "--engine", "lamacpp"], "did you mean 'llamacpp'?"),
        (["smolm2-135m"], "did you mean 'smollm2-135m'?"),
        ([converted(), "--source", tmp_path], "name one of its GGUF files"),
        ([tmp_path / "absent.gguf"], "no such file"),
        (["~nobody-at-all/m.gguf"], "no such file"),
        ([mamba], "unsupported architecture 'mamba"),
        ([converted(), "--source", write_checkpoint(tmp_path / "other", seed=1)], "is another model than"),
        ([converted(), "--prompts", tmp_path / "empty.txt"], "the prompt file is empty"),
        ([converted(), "--prompts", tmp_path / "absent.txt"], "no such file"),
        ([converted(), "--engine", "vllm"], "unknown backend 'vllm'"),
        ([converted(), "--engine", "none"], "nothing to verify"),
        ([tmp_path / "other"], "logitproof convert"),
    ):
        done = cli("verify", *arguments)
        (line,) = done.stderr.splitlines()
        assert (done.exit_code, done.stdout) == (2, "")
        assert message in line
    assert "no such file" in json.loads(cli("verify", tmp_path / "absent.gguf", "--json").stdout)["error"]


def test_a_misspelt_option_or_command_gets_a_suggestion(cli, converted):
    assert "--source" in cli("verify", converted(), "--sorce", "x").stderr
    assert "'verify'" in cli("verfy", converted()).stderr


@pytest.fixture
def read_only(tmp_path):
    (folder := tmp_path / "locked").mkdir(0o555)
    # Permissions do not stop root.
    mounted = os.access(folder, os.W_OK)
    if mounted and subprocess.run(["mount", "-t", "tmpfs", "-o", "ro", "tmpfs", folder]).returncode:
        pytest.skip("a read-only folder cannot be made")
    yield folder
    if mounted:
        subprocess.run(["umount", folder], check=True)


def test_a_read_only_folder_is_named_in_one_line(cli, monkeypatch, checkpoint, read_only):
    (line,) = cli("convert", checkpoint, "--out", read_only / "m.gguf").stderr.splitlines()
    assert line.startswith(f"error: {read_only / 'm.gguf'}: cannot write in its folder")
    monkeypatch.setenv("LOGITPROOF_HOME", str(read_only))
    (line,) = cli("runs").stderr.splitlines()
    assert line.startswith(f"error: {read_only}")


@pytest.mark.slow
def test_ctrl_c_gives_one_line_and_leaves_the_old_file(tmp_path, converted):
    (out := tmp_path / "t.npz").write_text("old")
    command = [LOGITPROOF, "trace", converted(), "--out", out, "--backend", "transformers", "--no-replay"]
    # A shell makes its background jobs ignore the signal.
    hear = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), "start_new_session": True}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **hear) as process:
        while process.poll() is None and len(list(tmp_path.iterdir())) == 1:
            time.sleep(0.05)
        time.sleep(0.2)
        os.killpg(process.pid, signal.SIGINT)
        (line,) = process.stderr.read().splitlines()
    assert (process.returncode, line.split(";")[0]) == (130, "interrupted")
    assert (list(tmp_path.iterdir()), out.read_text()) == ([out], "old")


def test_a_bug_of_ours_does_not_read_as_a_verdict(cli, converted, monkeypatch):
    monkeypatch.setattr(outcome, "perform", lambda *_: 1 / 0)
    assert cli("verify", converted()).exit_code == 70


def test_a_file_name_that_is_not_utf8_is_logged(cli, tmp_path, converted, ids_file):
    path = shutil.copy(converted(), tmp_path / "caf\udce9.gguf")
    assert cli("verify", path, "--prompts", ids_file).exit_code == 0


def test_a_ruined_store_is_named_and_left_alone(cli, tmp_path, monkeypatch, converted, ids_file):
    monkeypatch.setenv("LOGITPROOF_HOME", str(tmp_path))
    database = tmp_path / "mlruns" / "mlflow.db"
    database.parent.mkdir()
    database.write_text("not a database" * 100)
    done = cli("verify", converted(), "--prompts", ids_file)
    assert (done.exit_code, "MLflow cannot open it" in done.stderr) == (2, True)
    assert database.read_text() == "not a database" * 100


def test_paths_are_never_parsed_as_overrides(cli, tmp_path, checkpoint):
    folder = tmp_path / "a b,c=${d} [é]"
    shutil.copytree(checkpoint, folder)
    made = cli("convert", folder, "--out", folder / "x=1,${y}", "--type", "q4_0", "--json")
    assert len(json.loads(made.stdout)["sha256"]) == 64
    traced = cli("trace", folder / "x=1,${y}", "--out", folder / "${t}.npz", "--tap", "logits", "--json")
    assert json.loads(traced.stdout)["taps"] == ["logits"]


@pytest.mark.parametrize("arguments", [[], ["verify"]])
def test_help_loads_nothing_heavy(arguments):
    script = "from logitproof.cli.commands import app; app()"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-c", script, *arguments, "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Usage:" in done.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "torch", "mlflow", "hydra"}


@pytest.mark.parametrize(
    ("keys", "options", "code", "verdict", "warnings"),
    [
        ({}, ["--strict"], 0, "pass", []),
        ({"llama.context_length": 32}, [], 0, "pass", ["context_length"]),
        ({"llama.context_length": 32}, ["--strict"], 1, "pass", ["context_length"]),
        ({"llama.rope.freq_base": 1e4}, ["--allow", "rope_base"], 0, "pass", ["rope_base"]),
        ({"llama.rope.freq_base": 1e4}, ["--allow", "rope_base", "--strict"], 1, "pass", ["rope_base"]),
        ({"llama.rope.freq_base": 1e4}, ["--allow", "eos", "--allow", "inconclusive"], 1, "fail", []),
        ({"llama.block_count": 3}, ["--allow", "metadata"], 3, "inconclusive", ["metadata"]),
        ({"llama.block_count": 3}, ["--allow", "metadata,inconclusive"], 0, "inconclusive", ["metadata"]),
    ],
)
def test_allow_and_strict_decide_the_exit_code_also_on_replay(
    report, home, tmp_path, checkpoint, converted, ids_file, keys, options, code, verdict, warnings
):
    command = [
        "verify",
        rewrite_gguf(converted(), tmp_path / "m.gguf", keys),
        "--source",
        checkpoint,
        "--engine",
        "none",
    ]
    first, again = (report(*command, "--prompts", ids_file, *options, code=code) for _ in range(2))
    assert (first["verdict"], [each["cause"] for each in first["warnings"]]) == (verdict, warnings)
    assert again == first | {"replayed": True}
    tags = open_store(home).get_run(first["run_id"]).data.tags
    assert tags.get("warnings", "") == ", ".join(f"file: {cause}" for cause in warnings)
    assert Store(home).standings([first["run_id"]])[0].verdict == {0: "pass", 1: "fail", 3: "inconclusive"}[code]


def test_a_warning_shows_in_the_terminal_and_the_page_and_a_misspelt_cause_is_refused(
    cli, tmp_path, checkpoint, converted
):
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", {"llama.context_length": 32})
    done = cli("verify", path, "--source", checkpoint, "--engine", "none", "--html", tmp_path / "report.html")
    assert "Warning about the file. Cause: context_length." in done.stdout
    assert "Warning about the file. Cause: context_length" in (tmp_path / "report.html").read_text()
    done = cli("verify", path, "--allow", "normalisation")
    assert (done.exit_code, "did you mean 'normalization'?" in done.stderr) == (2, True)
