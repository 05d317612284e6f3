import pytest

from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import Probes
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.model.model import open_model
from logitproof.verify.parity import compare_backends
from logitproof.verify.tolerances import forward_profile
from tests.tiny import TOKEN_IDS

PROBES = Probes([], {"ids": TOKEN_IDS})


@pytest.mark.parametrize(("cache_type", "verdict"), [("f32", "pass"), ("f16", "fail")])
def test_a_float16_cache_is_too_coarse_for_parity(checkpoint, converted, cache_type, verdict):
    with LlamaCppBackend(open_model(converted()), cache_type) as engine:
        result = compare_backends(TransformersBackend(open_model(checkpoint)), engine, PROBES)
    assert (result.verdict, len(result.comparisons)) == (verdict, 37)


def test_the_smallest_recorded_fault_is_caught_where_it_starts(checkpoint):
    model = open_model(checkpoint)
    reference = TransformersBackend(model)
    reference.network.model.layers[1].mlp.up_proj.weight.data *= 1 + forward_profile().smallest_fault
    taps = [found.tap for found in compare_backends(reference, NumpyBackend(model), PROBES).findings]
    assert taps == ["blk.1.up", "logits"]
