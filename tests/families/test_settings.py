from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from logitproof.contract.planting.configs import random_config
from logitproof.errors import InputError, VariantError
from logitproof.families import FAMILIES, MODEL_TYPES
from logitproof.families.gguf_keys import ArchitectureKeys
from logitproof.families.limits import Count, Positive
from logitproof.families.llama import Mistral
from logitproof.families.mistral3 import Ministral3
from logitproof.families.settings import DeclaredSettings, config_key, fixed, key, override
from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.gguf_writer import typed
from logitproof.graph.rope import single
from logitproof.model.model import open_model

PATH = Path("config.json")
ROPE_SIZES = ("partial_rotary_factor", "original_max_position_embeddings")


class Example(DeclaredSettings):
    # This rule uses settings that are declared after it.
    units: Count = key(lambda model: model.multiple * model.heads, "units", zero=lambda model: 2 * model.heads)
    heads: Count = key("num_heads", "heads", default=4)
    scale: Positive = key("scale", "scale", null=0.1, absent=0.5)
    multiple: Count = config_key(3)
    causal: bool = fixed("causal", True, written=False)


class Changed(Example):
    heads = override(hf="n_head")
    scale = 1.0


@pytest.fixture
def from_keys(converted):
    def read(**keys):
        fields = {"general.architecture": "x"} | {f"x.{name}": value for name, value in keys.items()}
        file = replace(read_gguf(converted()), fields={name: typed(value) for name, value in fields.items()})
        return Example.read_keys(ArchitectureKeys(file))

    return read


def test_one_declaration_reads_the_config_and_writes_and_reads_the_gguf(from_keys):
    model, unused = Example.read_config({"num_heads": 5, "scale": None, "colour": "red"}, PATH)
    assert (model.gguf_keys(), unused) == ({"units": 15, "heads": 5, "scale": single(0.1)}, ("colour",))
    assert from_keys(**model.gguf_keys()).gguf_keys() == model.gguf_keys()
    assert from_keys(heads=5, units=0).gguf_keys() == {"units": 10, "heads": 5, "scale": 0.5}


def test_a_subclass_changes_a_declaration_or_gives_up_its_keys():
    model, unused = Changed.read_config({"n_head": 2, "num_heads": 5, "scale": 3.0}, PATH)
    assert (model.gguf_keys(), model.scale, unused) == ({"units": 6, "heads": 2}, 1.0, ("num_heads", "scale"))


def test_the_limits_hold_on_both_sides(from_keys):
    with pytest.raises(InputError, match="num_heads: 5000 is not between 1 and 4096"):
        Example.read_config({"num_heads": 5000}, PATH)
    with pytest.raises(MalformedGGUF, match=r"x\.heads.*5000 is not between 1 and 4096"):
        from_keys(heads=5000)
    with pytest.raises(MalformedGGUF, match=r"x\.heads.*missing"):
        from_keys()
    with pytest.raises(VariantError, match=r"x\.causal is False"):
        from_keys(heads=4, causal=False)


def test_a_setting_that_the_sources_family_lacks_has_no_key():
    file, _ = Ministral3.read_config(random_config("ministral3", Random(0)), PATH)
    source, _ = Mistral.read_config(random_config("mistral", Random(0)), PATH)
    assert "attention.temperature_scale" in file.gguf_keys()
    assert file.changed_to(source).gguf_keys() == source.gguf_keys()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_family_writes_each_key_that_llama_cpp_needs(family_checkpoint, model_type):
    family = next(each for each in FAMILIES if each.has_model_type(model_type))
    path = family_checkpoint(model_type) / "config.json"
    model = family.read_config(random_config(model_type, Random(0)), path)[0].as_stored()
    assert model.needed_keys() <= model.gguf_keys().keys()
    assert model.graph().layers == model.layers


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_default_belongs_to_a_key_that_is_read(model_type):
    # A key with a default is never reported as unused, so a stray default would hide it.
    family = next(each for each in FAMILIES if each.has_model_type(model_type))
    stray = family.config_defaults().keys() - {each.hf for each in family.declarations.values()}
    assert all("rope" in name or name in (*ROPE_SIZES, *family.inert_keys) for name in stray), stray


def test_qwen3_vl_takes_its_count_of_image_blocks_from_the_vision_config(family_checkpoint):
    assert open_model(family_checkpoint("qwen3_vl_text")).settings.gguf_keys()["n_deepstack_layers"] == 1
