import numpy as np
import pytest

from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.errors import InputError
from logitproof.model.model import open_model
from tests.tiny import TOKEN_IDS


@pytest.mark.parametrize("kind", [NumpyBackend, LlamaCppBackend])
def test_cached_decoding_equals_the_whole_prefix(converted, kind):
    with kind(open_model(converted())) as backend:
        whole = backend.trace(TOKEN_IDS)
        for split in (1, 13):
            backend.reset()
            backend.logits(TOKEN_IDS[:split], start=0)
            rest = backend.trace(TOKEN_IDS[split:-1], start=split)
            last = backend.logits(TOKEN_IDS[-1:], start=23)
            np.testing.assert_allclose(rest["blk.1.scores"], whole["blk.1.scores"][:, split:-1, :-1], atol=1e-5)
            np.testing.assert_allclose(np.concatenate([rest["logits"], last]), whole["logits"][split:], atol=1e-5)
        with pytest.raises(InputError, match="start position 3 disagrees with the 24 tokens"):
            backend.logits([1], start=3)


def test_the_cache_taps_hold_all_tokens_so_far_in_the_chosen_type(checkpoint):
    backend = NumpyBackend(open_model(checkpoint), "float64")
    first, second = backend.trace([5, 6], start=0), backend.trace([7], start=2)
    for cache, written in (("blk.1.cache_k", "blk.1.k_rope"), ("blk.1.cache_v", "blk.1.v")):
        np.testing.assert_array_equal(second[cache], np.concatenate([first[written], second[written]]))
    assert {values.dtype.name for values in second.values()} == {"float64"}


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (NumpyBackend, {"token_ids": []}, "no tokens"),
        (NumpyBackend, {"token_ids": [320]}, "outside the vocabulary"),
        (NumpyBackend, {"token_ids": [-1]}, "outside the vocabulary"),
        (NumpyBackend, {"token_ids": [1] * 65}, "more than the model's context"),
        (NumpyBackend, {"edits": {"blk.2.q": np.zeros_like}}, "no tap 'blk.2.q'"),
        (NumpyBackend, {"edits": {"embed": np.transpose}}, "changed the shape"),
        (TransformersBackend, {"start": 0}, "no KV cache"),
        (TransformersBackend, {"edits": {"embed": np.zeros_like}}, "cannot edit"),
        (LlamaCppBackend, {"edits": {"embed": np.zeros_like}}, "cannot edit"),
    ],
)
def test_a_backend_refuses_what_it_cannot_honour_and_still_works(converted, kind, arguments, message):
    with kind(open_model(converted())) as backend:
        with pytest.raises(InputError, match=message):
            backend.trace(**{"token_ids": [1, 2]} | arguments)
        assert backend.logits([1, 2]).shape == (2, 320)
