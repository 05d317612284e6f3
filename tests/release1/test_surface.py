"""Today's commands, settings, causes and Python API include release 1's."""

import json
import subprocess
import sys

import pytest

from logitproof import api
from tests.release1.surface import answer, broken, composed, parameters_of, recorded, signature_of

SURFACE = recorded("surface")


def newly_required(old, new):
    return [name for name, facts in new.items() if facts["required"] and name not in old]


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_takes_the_same_arguments_and_options(command):
    old, new = SURFACE["commands"][command], parameters_of(command)
    assert broken(old, new) + newly_required(old, new) == []


@pytest.mark.parametrize("choice", SURFACE["settings"])
def test_a_setting_keeps_its_default_and_can_be_overridden(choice):
    old, keys = (SURFACE["settings"][choice][part] for part in ("defaults", "overridable"))
    group = choice.partition("=")[0]
    # Which families the project's own evidence covers by default is no promise to a user.
    kept = old[group] | ({"families": "<any>"} if choice == "check=planted_faults" else {})
    assert broken(old | {group: kept}, composed(choice)) == []
    changed = composed(choice, *(f"{group}.{key}=other" for key in keys))[group]
    assert [key for key in keys if changed[key] != "other"] == []


def test_every_cause_is_still_known(workspace):
    verify = "verify wrong.gguf --engine trace.npz"
    assert answer(verify + "".join(f" --allow {cause}" for cause in SURFACE["causes"]))[0] == 0
    assert answer(f"{verify} --allow no_such_cause")[0] == 2


@pytest.mark.parametrize("name", SURFACE["signatures"])
def test_a_function_takes_the_same_parameters(name):
    old, new = SURFACE["signatures"][name], signature_of(name)
    assert broken(old, new) + newly_required(old, new) == []


def test_the_api_offers_the_same_names_and_attributes(workspace):
    assert [name for name in SURFACE["names"] if name not in api.__all__ or not hasattr(api, name)] == []
    result = api.verify("wrong.gguf", source="source", engine="numpy", prompts="prompts.txt")
    found, model = result.findings[0], api.open_model("model.gguf", source="source")
    assert [name for name in SURFACE["result"] if not hasattr(result, name)] == []
    assert [name for name in SURFACE["finding"] if not hasattr(found, name)] == []
    assert (type(found), found.cause, type(model), model.layers) == (api.Finding, "rope_base", api.Model, 2)
    assert model.tokenize([{"role": "user", "content": "in the"}]) == [256, 262, 260]
    with pytest.raises(api.LogitproofError):
        api.open_model("prompts.txt")


def test_the_bundle_lists_the_same_files_and_tensors(tmp_path):
    subprocess.run([sys.executable, "-m", "logitproof.contract.bundle", tmp_path], check=True)
    files = json.loads((tmp_path / "bundle.json").read_bytes())["files"]
    listed = {file["name"]: {each["name"]: each["shape"] for each in file["tensors"] or ()} for file in files}
    assert broken(SURFACE["bundle"], listed) == []
    assert api.verify(tmp_path / "model.gguf", source=tmp_path, engine=tmp_path / "trace.safetensors").verdict == "pass"
