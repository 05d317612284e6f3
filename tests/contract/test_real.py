"""On a small checkpoint, for speed. The pipeline runs both checks on SmolLM2-135M."""

import itertools

import pytest

from logitproof.formats.gguf_writer import typed
from logitproof.graph import numpy_ops as numpy_operators
from logitproof.publish import convert


@pytest.mark.parametrize("name", ["real_candidate_conversion", "real_candidate_logits"])
def test_passes(run_check, checkpoint, name):
    assert run_check(name, checkpoint).verdict == "pass"


@pytest.mark.parametrize(
    ("name", "claim"),
    [("real_candidate_conversion", "0.self_attn.k_proj"), ("real_candidate_logits", "llamacpp against transformers")],
)
def test_both_fail_when_q_and_k_stay_in_source_order(assert_broken, checkpoint, forget_to_permute, name, claim):
    forget_to_permute()
    assert_broken(name, claim, checkpoint)


def test_conversion_fails_on_metadata_that_drifts(monkeypatch, assert_broken, checkpoint):
    real, tokens = convert.write_gguf, itertools.count(5)

    def drifting(path, fields, tensors):
        real(path, fields | {"tokenizer.ggml.eos_token_id": typed(next(tokens))}, tensors)

    monkeypatch.setattr(convert, "write_gguf", drifting)
    for claim in ("eos_token_id", "the same hash"):
        assert_broken("real_candidate_conversion", claim, checkpoint)


def test_logits_fail_when_the_reference_is_wrong(monkeypatch, assert_broken, checkpoint):
    monkeypatch.setitem(numpy_operators._FUNCTIONS, "silu", lambda x: numpy_operators.silu(x) * 1.01)
    assert_broken("real_candidate_logits", "llamacpp against numpy", checkpoint)
