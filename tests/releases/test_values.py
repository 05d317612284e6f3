"""Each family keeps its taps, and those of release 1 compute the same values within float32 rounding."""

import numpy as np
import pytest

from logitproof import api
from logitproof.contract.planting.checkpoints import write_checkpoint
from tests.releases.models import write_model
from tests.releases.questions import FIRST, SECOND
from tests.releases.values import edit_effects, sweep_values, tap_values

VALUES, TAPS = FIRST.recorded("values"), SECOND.recorded("taps")
ROUNDING = 1e-5
"""As a share of a tap's root mean square."""


@pytest.fixture(params=VALUES)
def family(request):
    return request.param


@pytest.fixture
def source(tmp_path, family):
    return write_model(tmp_path / "source", family)


def moved(old, new):
    return [tap for tap in old if not np.allclose(new[tap], old[tap], rtol=0, atol=ROUNDING * old[tap][-1])]


def test_the_taps_keep_their_names_and_their_order(source, family):
    old = VALUES[family]["taps"]
    assert [tap for tap in api.open_model(source).taps if tap in old] == list(old)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TAPS)
def test_every_family_of_release_2_keeps_its_taps(tmp_path, model_type):
    old = TAPS[model_type]["taps"].split()
    model = api.open_model(write_checkpoint(tmp_path / "source", TAPS[model_type]["config"], seed=0))
    assert [tap for tap in model.taps if tap in old] == old


@pytest.mark.parametrize(("backend", "converted"), [("numpy", False), ("torch", False), ("numpy", True)])
def test_the_taps_keep_their_shapes_and_their_values(tmp_path, source, family, backend, converted):
    if converted:
        api.convert(source, source := tmp_path / "model.gguf")
    old = VALUES[family]["taps"]
    both = old, tap_values(source, backend, list(old))
    shapes, sketches = ([{tap: each[tap][part] for tap in old} for each in both] for part in ("shape", "sketch"))
    assert shapes[1] == shapes[0]
    assert moved(*sketches) == []


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_an_edit_of_a_tap_has_the_same_effect(source, family, backend):
    old = VALUES[family]["edits"]
    assert moved(old, edit_effects(source, backend, list(old))) == []


@pytest.mark.slow
@pytest.mark.parametrize("ablation", ["zero", "mean"])
def test_a_sweep_has_the_same_components_and_values(source, family, ablation):
    old, new = VALUES[family][ablation], sweep_values(source, ablation)
    assert list(new) == list(old)
    for name in old:
        np.testing.assert_allclose(new[name], old[name], rtol=1e-4, atol=1e-6, err_msg=name)
