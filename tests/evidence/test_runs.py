import json
import subprocess
import sys
from importlib import metadata

import pytest

from logitproof import api
from logitproof.errors import InputError
from logitproof.evidence.manifest import Manifest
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
    by_place = {(record["kind"], record["tap"]): record for record in records}
    assert by_place["weight", "blk.0.q"]["profile"].startswith("weights.Q8_0")
    assert by_place["step", "logits"]["profile"] == "int8_block32"
    assert by_place["step", "logits"]["difference"]["shape"] == [24, 320]
    with pytest.raises(InputError, match="is not empty"):
        api.verify(converted(), folder=tmp_path)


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
