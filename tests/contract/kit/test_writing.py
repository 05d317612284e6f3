import json
import sys

import pytest

from logitproof import api
from logitproof.contract.kit.models import RECIPES
from logitproof.errors import InputError
from logitproof.families import MODEL_TYPES


def test_every_family_has_a_model():
    assert {each.config["model_type"] for each in RECIPES.values()} == set(MODEL_TYPES)


def test_a_kit_is_the_same_each_time_and_needs_no_llamacpp(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    api.kit(tmp_path / "both", models=["gemma2", "smollm2"])
    (tmp_path / "one").mkdir()
    api.kit(tmp_path / "one", models="gemma2")
    api.kit(tmp_path / "other", models="smollm2")
    for folder in (tmp_path / "one", tmp_path / "other"):
        for path in (each for each in folder.rglob("*") if each.is_file() and each.name != "kit.json"):
            assert path.read_bytes() == (tmp_path / "both" / path.relative_to(folder)).read_bytes(), path


def test_rope_is_stated_in_both_spellings_but_for_one_model(tmp_path):
    models = api.kit(tmp_path / "kit", models=["llama3", "llama-rope-parameters"]).as_dict()["models"]
    newer, both = (json.loads((tmp_path / each["checkpoint"] / "config.json").read_text()) for each in models)
    assert both["rope_scaling"] | {"rope_theta": both["rope_theta"]} == both["rope_parameters"] | {"type": "llama3"}
    assert "rope_theta" not in newer
    assert newer["rope_parameters"]["rope_theta"] != 1e4


def test_nothing_is_overwritten(tmp_path):
    (own := tmp_path / "kit.json").write_text("mine")
    for target in (tmp_path, own):
        with pytest.raises(InputError, match="not an empty folder"):
            api.kit(target, models="llama")
    assert (list(tmp_path.iterdir()), own.read_text()) == ([own], "mine")
