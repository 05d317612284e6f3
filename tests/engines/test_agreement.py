"""All four backends, on every shape of model, at every tap."""

import numpy as np
import pytest

from logitproof import api
from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.torch_backend import TorchBackend
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.families import MODEL_TYPES
from logitproof.model.model import open_model
from tests.tiny import TOKEN_IDS, VARIANTS, write_checkpoint


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_backend_on_the_gguf_agrees_with_transformers_on_the_source(tmp_path, variant):
    source = write_checkpoint(tmp_path / "m", shards=2, **VARIANTS[variant])
    api.convert(source, tmp_path / "m.gguf")
    file = open_model(tmp_path / "m.gguf")
    expected = TransformersBackend(open_model(source)).trace(TOKEN_IDS)
    assert len(expected) == 37
    backends = (NumpyBackend(file), NumpyBackend(file, "float64"), TorchBackend(file), TransformersBackend(file))
    for backend in (*backends, LlamaCppBackend(file)):
        with backend:
            trace = backend.trace(TOKEN_IDS)
        assert trace.keys() == expected.keys()
        for tap, values in trace.items():
            np.testing.assert_allclose(values, expected[tap], atol=2e-5, err_msg=f"{backend.name} {tap}")


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_both_references_compute_each_family_as_transformers_does(tmp_path, family_checkpoint, model_type):
    source = open_model(family_checkpoint(model_type))
    api.convert(source.path, tmp_path / "m.gguf")
    file = open_model(tmp_path / "m.gguf")
    expected = TransformersBackend(source).trace(TOKEN_IDS)
    assert {f"blk.{layer}.resid_post" for layer in range(source.graph.layers)} < expected.keys()
    rebuilt = [TransformersBackend(file)] if file.family.config_values(file.settings) else []
    for backend in (NumpyBackend(source), NumpyBackend(file), TorchBackend(file), *rebuilt):
        trace = backend.trace(TOKEN_IDS)
        for tap, values in expected.items():
            np.testing.assert_allclose(trace[tap], values, atol=5e-5, rtol=1e-5, err_msg=f"{backend.name} {tap}")


@pytest.mark.parametrize("tap", ["embed", "blk.0.k", "blk.0.probs", "blk.1.context", "blk.1.resid_mid", "blk.1.act"])
def test_both_references_carry_an_edit_forward_alike(checkpoint, tap):
    model = open_model(checkpoint)
    edits = {tap: lambda values: values[..., ::-1]}
    plain, second = (backend(model).trace(TOKEN_IDS, ["logits"], edits) for backend in (NumpyBackend, TorchBackend))
    np.testing.assert_allclose(plain["logits"], second["logits"], atol=2e-5)
    assert np.abs(plain["logits"] - NumpyBackend(model).logits(TOKEN_IDS)).max() > 0.1
