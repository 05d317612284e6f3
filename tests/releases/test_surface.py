"""Today's commands, settings, causes and Python API include those of each release."""

import json
import subprocess
import sys

import pytest

from logitproof import api
from tests.releases.questions import RELEASES
from tests.releases.surface import answer, broken, composed, parameters_of, signature_of

SURFACES = {release: release.recorded("surface") for release in RELEASES}


def for_each(part, name):
    """Runs a test on each entry of that part of each release's surface."""
    cases = [(release, entry) for release in RELEASES for entry in SURFACES[release][part]]
    return pytest.mark.parametrize(("release", name), cases)


def newly_required(old, new):
    return [name for name, facts in new.items() if facts["required"] and name not in old]


@for_each("commands", "command")
def test_a_command_takes_the_same_arguments_and_options(release, command):
    old, new = SURFACES[release]["commands"][command], parameters_of(command)
    assert broken(old, new) + newly_required(old, new) == []


@pytest.mark.slow
@for_each("settings", "choice")
def test_a_setting_keeps_its_default_and_can_be_overridden(release, choice):
    old, keys = (SURFACES[release]["settings"][choice][part] for part in ("defaults", "overridable"))
    group = choice.partition("=")[0]
    # Which families the project's own evidence covers by default is no promise to a user.
    kept = old[group] | ({"families": "<any>"} if choice == "check=planted_faults" else {})
    assert broken(old | {group: kept}, composed(choice)) == []
    changed = composed(choice, *(f"{group}.{key}=other" for key in keys))[group]
    assert [key for key in keys if changed[key] != "other"] == []


@pytest.mark.slow
def test_every_cause_is_still_known(release, workspace):
    verify = "verify wrong.gguf --engine trace.npz"
    assert answer(verify + "".join(f" --allow {cause}" for cause in SURFACES[release]["causes"]))[0] == 0
    assert answer(f"{verify} --allow no_such_cause")[0] == 2


@for_each("signatures", "name")
def test_a_function_takes_the_same_parameters(release, name):
    old, new = SURFACES[release]["signatures"][name], signature_of(name)
    assert broken(old, new) + newly_required(old, new) == []


def test_the_api_offers_the_same_names_and_attributes(release, workspace):
    assert [name for name in SURFACES[release]["names"] if name not in api.__all__ or not hasattr(api, name)] == []
    result = api.verify("wrong.gguf", source="source", engine="numpy", prompts="prompts.txt")
    found, model = result.findings[0], api.open_model("model.gguf", source="source")
    assert [name for name in SURFACES[release]["result"] if not hasattr(result, name)] == []
    assert [name for name in SURFACES[release]["finding"] if not hasattr(found, name)] == []
    assert (type(found), found.cause, type(model), model.layers) == (api.Finding, "rope_base", api.Model, 2)
    assert model.tokenize([{"role": "user", "content": "in the"}]) == [256, 262, 260]
    with pytest.raises(api.LogitproofError):
        api.open_model("prompts.txt")


@pytest.mark.slow
def test_the_bundle_lists_the_same_files_and_tensors(release, tmp_path):
    subprocess.run([sys.executable, "-m", "logitproof.contract.bundle", tmp_path], check=True)
    files = json.loads((tmp_path / "bundle.json").read_bytes())["files"]
    listed = {file["name"]: {each["name"]: each["shape"] for each in file["tensors"] or ()} for file in files}
    assert broken(SURFACES[release]["bundle"], listed) == []
    assert api.verify(tmp_path / "model.gguf", source=tmp_path, engine=tmp_path / "trace.safetensors").verdict == "pass"
