import math

import numpy as np
import pytest

from logitproof.results.logits import logit_distance


def test_kl_runs_from_expected_to_actual_and_ignores_a_shift():
    distance = logit_distance(np.log([[0.6, 0.4], [0.6, 0.4]]), np.log([[0.1, 0.9], [0.6, 0.4]]) + 1000)
    assert distance.kl == pytest.approx([0.6 * math.log(6) + 0.4 * math.log(4 / 9), 0])
    assert distance.logprob_error == pytest.approx([math.log(6), 0])
    assert distance.same_top.tolist() == [False, True]


def test_nan_is_infinitely_far():
    assert logit_distance(np.zeros((1, 2)), np.array([[0, np.nan]])).logprob_error[0] == np.inf
