import pytest

from logitproof.contract import claims
from logitproof.graph import numpy_ops as numpy_operators
from logitproof.verify.file.tokenizer import vocabularies

pytestmark = pytest.mark.slow


def test_passes(run_check):
    assert run_check("fault_injection").verdict == "pass"


def test_fails_when_the_reference_ignores_the_spec(monkeypatch, assert_broken):
    real = numpy_operators.rms_norm
    monkeypatch.setattr(numpy_operators, "rms_norm", lambda x, weight, _: real(x, weight, 1e-5))
    assert_broken("fault_injection", "norm_epsilon shows first at blk.0.attn_norm (seen: None)")


def test_fails_when_the_tolerance_is_widened(monkeypatch, assert_broken):
    wide = claims.step_profile("float32").model_copy(update={"limit": 0.01})
    monkeypatch.setattr(claims, "step_profile", lambda _: wide)
    assert_broken("fault_injection", "norm_epsilon shows first")


def test_fails_when_token_types_are_not_compared(monkeypatch, assert_broken):
    monkeypatch.setattr(vocabularies, "_same_effect", lambda *_: True)
    assert_broken("fault_injection", "named special_token")
