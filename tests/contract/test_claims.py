import numpy as np

from logitproof.contract.claims import Claims


def test_claiming_nothing_is_no_pass():
    assert Claims().finish("x").verdict == "inconclusive"


def test_agreement_on_no_taps_or_on_missing_taps_is_no_pass():
    for expected in ({}, {"embed": np.ones((1, 2))}):
        claims = Claims()
        claims.agree("x", expected, {})
        assert claims.finish("x").verdict == "fail"
