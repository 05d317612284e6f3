import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from logitproof import api
from tests.tiny import places, rewrite_gguf

DENSE = "dense_2.weight"


@pytest.fixture
def with_module(tmp_path, family_checkpoint, ids_file):
    """Gives a checkpoint one module, and verifies a conversion whose Dense tensor is made from the module's."""

    def verify(model_type, stored=None, kind="Dense", activation="torch.nn.Identity", has_weights=True, bias=None):
        source = shutil.copytree(family_checkpoint(model_type), tmp_path / "m")
        (source / "modules.json").write_text(
            json.dumps([{"type": f"sentence_transformers.models.{kind}", "path": "d"}])
        )
        (source / "d").mkdir()
        (source / "d" / "config.json").write_text(json.dumps({"bias": False, "activation_function": activation}))
        width = json.loads((source / "config.json").read_text())["hidden_size"]
        weight = np.random.default_rng(0).normal(size=(width, width)).astype(np.float32)
        if has_weights:
            safetensors.numpy.save_file({"linear.weight": weight}, source / "d" / "model.safetensors")
        api.convert(source, tmp_path / "own.gguf")
        tensors = {DENSE: stored(weight)} if stored else {}
        if bias is not None:
            tensors["dense_2.bias"] = np.full(width, bias)
        path = rewrite_gguf(tmp_path / "own.gguf", tmp_path / "m.gguf", tensors=tensors)
        return api.verify(path, source=source, engine="none", prompts=ids_file)

    return verify


@pytest.mark.parametrize(("model_type", "blame"), [("lfm2", "file"), ("qwen3", "engine")])
def test_a_lost_dense_module_blames_the_side_that_could_hold_it(with_module, model_type, blame):
    result = with_module(model_type)
    assert (places(result), "file: pass" in result.headline) == ([(blame, "tensor_missing", None)], False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "activation", "found"),
    [
        (np.copy, "torch.nn.Identity", []),
        (np.transpose, "torch.nn.Identity", [("file", "transposed", None)]),
        (np.copy, "torch.nn.Tanh", [("engine", "activation", None)]),
    ],
)
def test_a_dense_module_in_the_file_is_compared(with_module, stored, activation, found):
    assert places(with_module("lfm2", stored, activation=activation)) == found


@pytest.mark.slow
@pytest.mark.parametrize(("bias", "found"), [(1.0, [("file", "unknown", None)]), (0.0, [])])
def test_a_bias_that_the_module_does_not_have_is_a_fault(with_module, bias, found):
    assert places(with_module("lfm2", np.copy, bias=bias)) == found


@pytest.mark.slow
def test_a_dense_module_without_readable_weights_is_named(with_module):
    assert "The weight of the module d" in str(with_module("lfm2", np.copy, has_weights=False).not_checked)


@pytest.mark.parametrize(("kind", "verdict"), [("LayerNorm", "inconclusive"), ("Normalize", "pass")])
def test_any_other_module_that_changes_an_embedding_prevents_a_pass(with_module, kind, verdict):
    assert with_module("qwen3", kind=kind).verdict == verdict
