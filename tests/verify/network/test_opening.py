import shutil

import numpy as np
import pytest

from logitproof import api
from logitproof.engines.any_family.passes import logits_of
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.errors import InputError
from logitproof.formats.gguf_reader import read_gguf
from logitproof.model.generic_family import open_config, open_generic
from logitproof.model.model import open_model
from logitproof.verify.network import opening
from logitproof.verify.network.opening import open_network
from tests.tiny import TOKEN_IDS, edit_json, quick_only, rewrite_gguf, write_checkpoint


def config_of(source, folder):
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    return folder


def assert_computes_the_file(network, file):
    (logits,) = logits_of(network, [TOKEN_IDS])
    np.testing.assert_allclose(logits, NumpyBackend(open_model(file)).logits(TOKEN_IDS), atol=2e-4)


@pytest.mark.parametrize("has_weights", quick_only([True, False], True))
def test_a_gguf_is_run_on_its_own_rounded_weights(tmp_path, checkpoint, converted, has_weights):
    source = open_generic(checkpoint) if has_weights else open_config(config_of(checkpoint, tmp_path / "config"))
    network, (note,) = open_network(open_generic(converted("q4_0")), source)
    assert_computes_the_file(network, converted("q4_0"))
    assert "give llama.cpp's logits" in note


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", "deepseek_v3", "qwen3_5_text"])
def test_a_config_is_enough_for_tensors_that_a_converter_changes(tmp_path, family_checkpoint, model_type):
    api.convert(source := family_checkpoint(model_type), file := tmp_path / "model.gguf")
    network, _ = open_network(open_generic(file), open_config(config_of(source, tmp_path / "config")))
    assert_computes_the_file(network, file)


@pytest.mark.slow
def test_a_fault_that_the_map_absorbs_is_refused_or_else_warned_of(tmp_path, checkpoint, converted, monkeypatch):
    norms = {
        name: lambda gains: gains + 1 for name in read_gguf(converted()).tensors if name.endswith("ffn_norm.weight")
    }
    file, source = open_generic(rewrite_gguf(converted(), tmp_path / "m.gguf", tensors=norms)), open_generic(checkpoint)
    with pytest.raises(InputError, match=r"more than rounding.*logitproof verify"):
        open_network(file, source)
    monkeypatch.setattr(opening, "llamacpp_installed", lambda: False)
    assert "could not be held to llama.cpp" in open_network(file, source)[1][0]
    with pytest.raises(InputError, match=r"only llama\.cpp can show"):
        open_network(file, open_config(config_of(checkpoint, tmp_path / "config")))


@pytest.mark.slow
def test_a_tensor_that_the_file_lacks_is_refused_unless_it_changes_nothing(tmp_path):
    def opened(name, change):
        source = write_checkpoint(tmp_path / name, change=change, attention_bias=True)
        api.convert(source, whole := tmp_path / f"{name}.gguf")
        biases = dict.fromkeys(name for name in read_gguf(whole).tensors if name.endswith("attn_output.bias"))
        file = rewrite_gguf(whole, tmp_path / f"{name}-cut.gguf", tensors=biases)
        return open_network(open_generic(file), open_generic(source))

    with pytest.raises(InputError, match="more than rounding"):
        opened("needed", None)
    _, notes = opened("idle", lambda weights: [x.zero_() for name, x in weights.items() if "o_proj.bias" in name])
    assert "no tensor for model.layers.0.self_attn.o_proj.bias and 1 more" in notes[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [({"intermediate_size": 24}, r"no tensor fits transformers' .*gate_proj"), ({"hidden_act": "relu"}, "rounding")],
)
def test_the_config_of_another_model_is_refused(tmp_path, checkpoint, converted, change, message):
    edit_json((folder := config_of(checkpoint, tmp_path / "config")) / "config.json", **change)
    with pytest.raises(InputError, match=message):
        open_network(open_generic(converted()), open_config(folder))


def test_a_gguf_needs_a_source(converted):
    with pytest.raises(InputError, match=r"config\.json, as --source"):
        open_network(open_generic(converted()), None)
