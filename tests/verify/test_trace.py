import numpy as np
import pytest
import safetensors.numpy

from logitproof import api
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.errors import InputError
from logitproof.model.model import open_model
from tests.tiny import TOKEN_IDS


@pytest.mark.parametrize(("name", "load"), [("t.safetensors", safetensors.numpy.load_file), ("t.NPZ", np.load)])
@pytest.mark.parametrize("backend", ["numpy", "llamacpp"])
def test_a_trace_holds_the_ids_and_every_tap_in_source_order(
    tmp_path, checkpoint, converted, ids_file, name, load, backend
):
    result = api.trace(converted(), tmp_path / name, prompts=ids_file, backend=backend)
    trace, expected = dict(load(tmp_path / name)), NumpyBackend(open_model(checkpoint)).trace(TOKEN_IDS)
    assert trace.pop("token_ids").tolist() == TOKEN_IDS
    assert set(trace) == set(result.details["taps"]) == set(expected)
    assert (trace["blk.0.k"].shape, trace["blk.0.scores"].shape) == ((24, 32), (4, 24, 24))
    for tap, values in trace.items():
        np.testing.assert_allclose(values, expected[tap], atol=2e-5, err_msg=tap)


def test_taps_are_chosen_by_name_role_or_pattern(tmp_path, converted):
    result = api.trace(converted(), tmp_path / "t.npz", backend="llamacpp", taps=["logits", "scores", "blk.1.?"])
    assert result.details["taps"] == ["blk.0.scores", "blk.1.q", "blk.1.k", "blk.1.v", "blk.1.scores", "logits"]
    assert set(np.load(tmp_path / "t.npz")) == {"token_ids", *result.details["taps"]}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("t.pt", {}, "ends in"),
        ("t.npz", {"taps": ["blk.9.q"]}, "no tap matches"),
        ("t.npz", {"index": 6}, "no prompt 6"),
    ],
)
def test_refusals(tmp_path, checkpoint, name, options, message):
    with pytest.raises(InputError, match=message):
        api.trace(checkpoint, tmp_path / name, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "roles"), [("numpy", ["attn_out", "ffn_out", "resid_post"]), ("llamacpp", ["resid_post"])]
)
def test_any_family_has_the_native_taps_and_its_trace_passes(
    tmp_path, checkpoint, converted, ids_file, request, backend, roles
):
    file, expected = converted(), NumpyBackend(open_model(checkpoint)).trace(TOKEN_IDS)
    request.getfixturevalue("no_native_family")
    result = api.trace(file, out := tmp_path / "t.npz", source=checkpoint, prompts=ids_file, backend=backend)
    assert result.details["taps"] == [*(f"blk.{layer}.{role}" for layer in range(2) for role in roles), "logits"]
    for tap in result.details["taps"]:
        np.testing.assert_allclose(np.load(out)[tap], expected[tap], atol=2e-5, err_msg=tap)
    assert api.verify(file, source=checkpoint, engine=out).verdict == "pass"
