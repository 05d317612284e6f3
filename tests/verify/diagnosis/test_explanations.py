import numpy as np
import pytest
import transformers

from logitproof import api
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.graph.taps import role_of
from logitproof.model.model import open_model
from tests.tiny import TOKEN_IDS


@pytest.mark.parametrize(("base", "causes"), [(50_000.0, []), (43_000.0, ["rope_base"])])
def test_a_fault_within_the_noise_is_found_if_it_explains_the_engine_far_better(tmp_path, checkpoint, base, causes):
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    config.rope_parameters["rope_theta"] = base
    trace = TransformersBackend(open_model(checkpoint), config).trace(TOKEN_IDS)
    taps = {tap: values for tap, values in trace.items() if role_of(tap) == "resid_post"}
    np.savez(tmp_path / "t.npz", token_ids=TOKEN_IDS, precision="bfloat16", **taps)
    result = api.verify(checkpoint, engine=tmp_path / "t.npz")
    assert result.metrics["engine.worst_share_of_limit"] < 1
    assert [found.cause for found in result.findings] == causes
