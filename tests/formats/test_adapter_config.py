import json
import shutil

import pytest

from logitproof.errors import InputError
from logitproof.formats.adapter_config import base_folder, read_adapter_config
from logitproof.model.model import open_model
from tests.tiny import edit_json


def write_config(folder, **values):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "base_model_name_or_path": "models/base"} | values
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"use_dora": True}, "use_dora = true, which is DoRA, is not implemented; merge it with PEFT"),
        ({"peft_type": "IA3"}, 'peft_type = "IA3" is not implemented'),
        ({"init_lora_weights": "pissa_niter_4"}, 'init_lora_weights = "pissa_niter_4" is not implemented'),
        ({"alora_invocation_tokens": [5]}, "which is aLoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"key_of_a_later_release": 0.5}, "key_of_a_later_release = 0.5 is not implemented"),
        ({"peft_type": None}, "it has no peft_type"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path: Field required"),
        ({"r": 0}, "r: Input should be greater than 0"),
        ({"use_rslora": "false"}, "use_rslora: Input should be a valid boolean"),
        ({"alpha_pattern": {"q_proj(": 4}}, "is no regular expression"),
    ],
)
def test_a_variant_or_a_bad_value_is_refused_by_name(tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        read_adapter_config(write_config(tmp_path, **values))


def test_keys_that_are_not_set_change_nothing(tmp_path):
    config = read_adapter_config(write_config(tmp_path, use_dora=False, later_key=None, loftq_config={}, r=4))
    assert config.scale("model.layers.0.mlp.up_proj") == 2


def test_a_relative_base_starts_here_or_else_around_the_adapter(tmp_path, checkpoint, monkeypatch):
    adapter = write_config(tmp_path / "project/out/step-500")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"'models/base', was not found .*Set base_model_name_or_path"):
        base_folder(adapter)
    for place in (tmp_path / "project/models/base", tmp_path / "models/base"):
        shutil.copytree(checkpoint, place)
        assert base_folder(adapter).samefile(place)


def test_folders_that_cannot_be_merged_say_why(tmp_path, checkpoint):
    adapter = write_config(tmp_path / "adapter", base_model_name_or_path=str(checkpoint))
    with pytest.raises(InputError, match="pickled weights are never loaded"):
        open_model(adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(adapter))
    with pytest.raises(InputError, match="is an adapter too"):
        open_model(adapter)
    with pytest.raises(InputError, match="holds both a model and an adapter"):
        open_model(write_config(shutil.copytree(checkpoint, tmp_path / "both")))
