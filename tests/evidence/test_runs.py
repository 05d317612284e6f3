import json
import shutil
import subprocess
import sys
from importlib import metadata

import pytest

from logitproof import api
from logitproof.errors import InputError
from logitproof.evidence.manifest import Manifest
from logitproof.evidence.runs import perform
from logitproof.evidence.settings import Settings
from logitproof.formats.conf import read_conf
from logitproof.formats.files import sha256_file


def test_a_result_folder_stands_alone(tmp_path, checkpoint, converted, ids_file):
    api.verify(converted("q8_0"), source=checkpoint, prompts=ids_file, folder=tmp_path)
    manifest = Manifest.model_validate_json((tmp_path / "manifest.json").read_bytes())
    assert {each.name: each.sha256 for each in manifest.artifacts} == {
        name: sha256_file(tmp_path / name)
        for name in ("result.json", "report.txt", "report.html", "comparisons.jsonl", "prompts.json")
    }
    inputs = {each.name: each.sha256 for files in manifest.inputs.values() for each in files}
    assert inputs == {path.name: sha256_file(path) for path in (converted("q8_0"), ids_file, *checkpoint.iterdir())}
    assert not any(str(tmp_path.parent) in path.read_text() for path in tmp_path.iterdir())

    records = [json.loads(line) for line in (tmp_path / "comparisons.jsonl").read_text().splitlines()]
    by_place = {(record["kind"], record["tap"]): record for record in reversed(records)}
    assert by_place["weight", "blk.0.q"]["profile"].startswith("weights.Q8_0")
    assert by_place["step", "logits"]["profile"] == "int8_block32"
    assert by_place["step", "logits"]["difference"]["shape"] == [24, 320]
    for folder in (tmp_path, tmp_path / "absent" / ".."):
        with pytest.raises(InputError, match="is not empty"):
            api.verify(converted(), folder=folder)


@pytest.mark.parametrize(
    ("check", "given", "written", "victim"),
    [
        ("quantize", {"like": "Q4_0"}, "out", "in.gguf"),
        ("quantize", {"like": "Q4_0", "out": "new.gguf", "text": "text.txt"}, "recipe", "text.txt"),
        ("quantize", {"like": "Q4_0", "out": "new.gguf"}, "save_imatrix", "in.gguf"),
        ("repair", {}, "out", "in.gguf"),
        ("repair", {}, "out", "source/model.safetensors"),
        ("verify", {}, "html", "source/merges.txt"),
        ("verify", {}, "receipt", "source/config.json"),
        ("trace", {"prompts": "text.txt"}, "out", "source/model.safetensors"),
        ("quality", {"files": ["other.gguf"]}, "markdown", "other.gguf"),
        ("calibrate", {"positive": "text.txt", "negative": "english"}, "out", "text.txt"),
    ],
)
def test_no_check_writes_over_a_file_that_it_reads(
    tmp_path, monkeypatch, checkpoint, converted, check, given, written, victim
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(checkpoint, "source")
    for name in ("in.gguf", "other.gguf"):
        shutil.copy(converted(), name)
    for name in ("text.txt", "source/merges.txt"):
        (tmp_path / name).write_text("The tide.\n")
    before = {path: path.is_file() and sha256_file(path) for path in tmp_path.rglob("*")}
    config = {
        "model": read_conf("model", "local") | {"path": "in.gguf", "source": "source"},
        "backend": read_conf("backend", "numpy"),
        "check": read_conf("check", check) | given,
    }
    (config if written == "receipt" else config["check"])[written] = f"absent/../{victim}"
    with pytest.raises(InputError, match="is an input"):
        perform(Settings.model_validate(config), tmp_path / "result")
    assert {path: path.is_file() and sha256_file(path) for path in tmp_path.rglob("*")} == before


def test_two_names_of_one_file_are_not_two_outputs(tmp_path, converted):
    with pytest.raises(InputError, match="is named for two outputs"):
        api.quantize(converted(), tmp_path / "out", like="Q4_0", recipe=tmp_path / "absent" / ".." / "out")


@pytest.mark.slow
def test_a_result_needs_no_mlflow_hydra_dvc_or_llama_cpp(checkpoint, converted):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['mlflow', 'hydra', 'omegaconf', 'dvc', 'llama_cpp']))\n"
        "from logitproof import api\n"
        "print(api.verify(sys.argv[1], source=sys.argv[2], engine='torch').verdict)\n"
        "print(api.verify(sys.argv[1], source=sys.argv[2]).as_dict())"
    )
    done = subprocess.run([sys.executable, "-c", script, converted(), checkpoint], capture_output=True, text=True)
    assert done.stdout.startswith("pass\n")
    assert "'verdict': 'inconclusive'" in done.stdout
    assert f"`pip install llama-cpp-python=={metadata.version('llama-cpp-python')}`" in done.stdout
