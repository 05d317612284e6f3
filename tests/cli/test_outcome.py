"""Replay, and what must not be replayed."""

import importlib.util
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from logitproof.evidence import store
from logitproof.evidence.store import Store
from logitproof.formats.files import sha256_file
from tests.tiny import TOKEN_IDS, edit_json, write_jsonl


@pytest.fixture
def verify(report, fresh, ids_file):
    return lambda model, *more: report("verify", model, "--engine", "torch", "--prompts", ids_file, *more)


def artifact(workspace, run_id, name):
    return next((workspace / "mlruns" / "artifacts").glob(f"*/{run_id}/artifacts/{name}"))


@pytest.mark.slow
def test_a_link_a_copy_a_profile_and_an_ollama_name_all_replay(verify, fresh, converted, ollama):
    first = verify(converted())
    Path("link").symlink_to(converted())
    shutil.copy(converted(), "copy.gguf")
    (fresh / "conf" / "model").mkdir(parents=True)
    (fresh / "conf" / "model" / "mine.yaml").write_text("path: copy.gguf")
    (fresh / "conf" / "model" / "alias.yaml").write_text("upstream_model: mine")
    ollama("library/tiny3.1/latest", model=converted())
    assert not first["replayed"]
    for name in ("link", "copy.gguf", "mine", "alias", "tiny3.1", "tiny3.1:latest"):
        assert verify(name) == first | {"replayed": True}
    assert not verify("alias", "--no-replay")["replayed"]


@pytest.mark.slow
def test_a_run_made_under_an_upstream_profile_replays_under_its_own_name_and_the_other(cli, report, fresh):
    (fresh / "conf" / "model").mkdir(parents=True)
    (fresh / "conf" / "model" / "alias.yaml").write_text("upstream_model: synthetic")
    assert "replayed" not in cli("run", "model=alias", "check=ablate").stdout
    assert report("ablate", "alias")["replayed"]
    assert report("ablate", "synthetic", "--components", "ffn,layer,attn")["replayed"]
    (fresh / "conf" / "model" / "alias.yaml").write_text("upstream_model: alias")
    assert "in a circle" in cli("ablate", "alias").stderr


def test_other_bytes_prompts_settings_and_sources_each_recompute(verify, checkpoint, converted):
    source = shutil.copytree(checkpoint, "source")
    shutil.copy(converted(), "m.gguf")
    prompts = write_jsonl(Path("p.jsonl"), {"token_ids": TOKEN_IDS})

    def is_new(*more):
        return not verify("m.gguf", "--source", source, "--prompts", prompts, *more)["replayed"]

    assert is_new() and not is_new()
    shutil.copy(converted("f16"), "m.gguf")
    assert is_new()
    write_jsonl(prompts, {"token_ids": TOKEN_IDS[1:]})
    assert is_new()
    assert is_new("--max-tokens", 100) and is_new("--engine", "numpy")
    edit_json(Path(source, "tokenizer_config.json"), model_max_length=7)
    assert is_new() and not is_new()


@pytest.mark.slow
def test_a_change_to_the_code_recomputes_and_outdates_only_the_checks_that_may_import_it(
    report, verify, fresh, checkpoint, converted, edit_code
):
    def runs():
        return [report("convert", checkpoint, "--out", "a.gguf"), verify(converted()), report("ablate", checkpoint)]

    before = runs()
    for name, stale in (
        ("report/terminal.py", [False, False, False]),
        ("steering/steer.py", [False, False, False]),
        ("ablation/sweep/engine.py", [False, False, True]),
        ("graph/torch_ops.py", [True, True, True]),
    ):
        edit_code(name)
        standings = Store(fresh).standings([run["run_id"] for run in before])
        before = runs()
        assert [each.verdict == "outdated" for each in standings] == [not run["replayed"] for run in before] == stale


@pytest.mark.slow
def test_a_page_is_not_replayed_after_a_change_to_the_report(verify, converted, edit_code):
    verify(converted())
    edit_code("report/report.html.jinja")
    assert [verify(converted(), "--html", "r.html")["replayed"] for _ in range(2)] == [False, True]


@pytest.mark.slow
def test_a_replay_brings_back_its_output_files(report, fresh, checkpoint, converted, verify, monkeypatch):
    made = report("convert", checkpoint, "--out", "a.gguf")
    Path("a.gguf").write_text("overwritten")
    for name in ("a.gguf", "elsewhere/b.gguf"):
        assert report("convert", checkpoint, "--out", name)["replayed"]
        assert sha256_file(Path(name)) == made["sha256"]
    verify(converted())
    assert verify(converted(), "--html", "r.html")["replayed"]
    assert "engine: pass" in Path("r.html").read_text()

    monkeypatch.setattr(store, "LARGEST_KEPT_OUTPUT", 0)
    replays = [report("convert", checkpoint, "--out", name, "--type", "f16")["replayed"] for name in "ccd"]
    assert replays == [False, True, False]


def test_a_replay_never_overwrites_an_input(cli, report, fresh, checkpoint):
    source = shutil.copytree(checkpoint, fresh / "source")
    report("convert", source, "--out", "a.gguf")
    assert cli("convert", source, "--out", source / "config.json").exit_code == 2
    assert sha256_file(source / "config.json") == sha256_file(checkpoint / "config.json")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["result.json", "manifest.json", "report.txt", "outputs/0/a.gguf"])
def test_an_altered_artifact_is_noticed(cli, report, fresh, checkpoint, name):
    first = report("convert", checkpoint, "--out", "a.gguf")
    with artifact(fresh, first["run_id"], name).open("ab") as file:
        file.write(b" ")
    done = cli("convert", checkpoint, "--out", "b.gguf")
    assert ("altered" in done.stderr, "replayed" in done.stdout) == (True, False)
    assert sha256_file(Path("b.gguf")) == first["sha256"]


@pytest.mark.slow
@pytest.mark.parametrize("status", ["RUNNING", "FAILED", "KILLED"])
def test_an_unfinished_run_is_not_replayed(verify, fresh, converted, status):
    Store(fresh).client.update_run(verify(converted())["run_id"], status=status)
    assert not verify(converted())["replayed"]


@pytest.mark.slow
def test_a_moved_workspace_keeps_its_runs(verify, fresh, converted, monkeypatch):
    first = verify(converted())
    os.rename(fresh, moved := fresh.with_name("50% moved é"))  # noqa: PTH104
    monkeypatch.setenv("LOGITPROOF_HOME", str(moved))
    assert verify(converted()) == first | {"replayed": True}
    assert artifact(moved, verify(converted("f16"))["run_id"], "manifest.json").is_file()
    assert not fresh.exists()


def test_a_store_of_a_later_format_is_refused(cli, fresh):
    later = Store(fresh)
    later.client.set_experiment_tag(later.experiment, "logitproof.format_version", "2")
    assert "has format '2'" in cli("runs").stderr


@pytest.fixture
def other_llamacpp(tmp_path):
    """A copy of the package, and a function that stands for a rebuild: it changes one library's bytes."""
    installed = Path(importlib.util.find_spec("llama_cpp").origin).parent
    package = shutil.copytree(installed, tmp_path / "site" / "llama_cpp")

    def rebuild(library):
        for path in (package / "lib").glob(f"{library}.*"):
            with path.open("ab") as file:
                file.write(b"\0")

    return package, rebuild


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["LLAMA_CPP_LIB_PATH", "LD_LIBRARY_PATH", "PYTHONPATH"])
def test_another_build_of_llamacpp_recomputes(verify, converted, other_llamacpp, monkeypatch, variable):
    package, rebuild = other_llamacpp
    assert verify(converted(), "--engine", "llamacpp")["verdict"] == "pass"
    folder = package.parent if variable == "PYTHONPATH" else package / "lib"
    monkeypatch.setenv(variable, str(folder), prepend=os.pathsep if variable == "PYTHONPATH" else None)
    if variable == "PYTHONPATH":
        monkeypatch.syspath_prepend(folder)
        monkeypatch.delitem(sys.modules, "llama_cpp", raising=False)
    assert verify(converted(), "--engine", "llamacpp")["replayed"]
    rebuild("libggml-cpu")
    runs = [verify(converted(), "--engine", "llamacpp") for _ in range(2)]
    assert [(run["verdict"], run["replayed"]) for run in runs] == [("pass", False), ("pass", True)]


@pytest.mark.slow
def test_another_build_of_a_python_library_recomputes(verify, converted, tmp_path, monkeypatch):
    installed = metadata.distribution("safetensors")
    record = next(path for path in installed.files if path.name == "RECORD")
    copy = shutil.copytree(record.locate().parent, tmp_path / "site" / record.parent) / "RECORD"
    verify(converted())
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert verify(converted())["replayed"]
    copy.write_text(copy.read_text().replace(".so,sha256=", ".so,sha256=0"))
    assert not verify(converted())["replayed"]


def test_a_folder_without_llamacpp_is_an_error_and_no_replayed_pass(
    cli, verify, fresh, converted, ids_file, monkeypatch
):
    verify(converted(), "--engine", "llamacpp")
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(fresh))
    assert cli("verify", converted(), "--prompts", ids_file).exit_code == 2


def test_taps_are_read_by_the_ggml_that_the_chosen_llamacpp_uses(other_llamacpp):
    folder = other_llamacpp[0] / "lib"
    script = "import logitproof.engines.llamacpp.worker, psutil; "
    script += "print(*(m.path for m in psutil.Process().memory_maps()))"
    environment = os.environ | {"LLAMA_CPP_LIB_PATH": str(folder)}
    mapped = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert [Path(path).parent for path in mapped if "libggml-base" in path] == [folder]


def test_a_file_that_is_only_looked_for_recomputes(cli, report, fresh, checkpoint):
    source = shutil.copytree(checkpoint, fresh / "source", ignore=shutil.ignore_patterns("*token*"))
    report("convert", source, "--out", "a.gguf")
    (source / "vocab.json").write_text("{}")
    assert "has vocab.json" in cli("convert", source, "--out", "a.gguf").stderr


def test_a_template_that_moves_to_another_folder_recomputes(report, fresh, checkpoint):
    source = shutil.copytree(checkpoint, fresh / "source")
    (template := source / "chat_template.jinja").write_text("{{ messages[0].content }}")
    first = report("convert", source, "--out", "a.gguf")
    (source / "additional_chat_templates").mkdir()
    template.rename(source / "additional_chat_templates" / template.name)
    assert report("convert", source, "--out", "a.gguf")["sha256"] != first["sha256"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "name", "original"),
    [
        ("configuration_files", "config.4.0.0.json", "config.json"),
        ("transformers_weights", "other.safetensors", "model.safetensors"),
    ],
)
def test_a_file_that_only_transformers_reads_recomputes(verify, fresh, checkpoint, key, name, original):
    source = shutil.copytree(checkpoint, fresh / "source")
    shutil.copy(source / original, source / name)
    edit_json(source / "config.json", **{key: [name] if key == "configuration_files" else name})
    assert [verify(source)["replayed"] for _ in range(2)] == [False, True]
    (source / name).write_bytes((source / name).read_bytes()[:-1] + b" ")
    assert not verify(source)["replayed"]


@pytest.mark.slow
def test_files_that_a_run_leaves_in_the_checkpoints_folder_do_not_stop_its_replay(report, fresh, checkpoint):
    source = shutil.copytree(checkpoint, fresh / "source")
    for command, name in (("convert", "m.gguf"), ("trace", "t.safetensors")):
        assert [report(command, source, "--out", source / name)["replayed"] for _ in range(2)] == [False, True]
