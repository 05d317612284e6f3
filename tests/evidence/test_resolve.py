import pytest

from logitproof import api
from logitproof.errors import InputError
from logitproof.evidence.resolve import resolve_name
from logitproof.formats.conf import read_conf


@pytest.mark.slow
def test_a_profile_and_a_hub_id_name_the_same_checkpoint():
    pin = read_conf("model", "smollm2-135m")["hub"]
    profile, hub = resolve_name("smollm2-135m"), resolve_name(f"{pin['repository']}@{pin['revision']}")
    assert profile.model.extent == hub.model.extent
    assert (profile.origin.revision, profile.origin.licence) == (hub.origin.revision, "Apache-2.0")


@pytest.mark.parametrize("name", ["models/absent.gguf", "here/absent", "absent", "local"])
def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch, name):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"no such file or folder$"):
        resolve_name(name)


def test_only_verify_takes_a_gguf_as_the_source_or_a_checkpoint_as_the_model(checkpoint, converted):
    with pytest.raises(InputError, match="only verify takes one with a source"):
        api.ablate(checkpoint, source=checkpoint)
    with pytest.raises(InputError, match="for ablate, the source must be a checkpoint"):
        api.ablate(converted(), source=converted())
