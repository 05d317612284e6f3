import pytest

from logitproof import api
from logitproof.checks.resolve import resolve_name
from logitproof.errors import InputError
from logitproof.formats.conf import read_conf


def test_a_profile_and_a_hub_id_name_the_same_checkpoint():
    pin = read_conf("model", "smollm2-135m")["hub"]
    profile, hub = resolve_name("smollm2-135m"), resolve_name(f"{pin['repository']}@{pin['revision']}")
    assert profile.model.spec == hub.model.spec
    assert (profile.origin.revision, profile.origin.licence) == (hub.origin.revision, "Apache-2.0")


@pytest.mark.parametrize("name", ["models/absent.gguf", "here/absent", "absent", "local"])
def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch, name):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"no such file or folder$"):
        resolve_name(name)


def test_the_source_must_be_a_checkpoint_and_the_model_a_gguf(checkpoint, converted):
    for model, source in ((converted(), converted()), (checkpoint, checkpoint)):
        with pytest.raises(InputError, match="must be a GGUF file and the source a checkpoint"):
            api.verify(model, source=source)
