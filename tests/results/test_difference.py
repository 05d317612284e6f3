import hashlib
import math
from dataclasses import replace

import numpy as np
import pytest

from logitproof.results.comparison import compare_tap
from logitproof.results.difference import Meter, measure


def test_figures_against_arithmetic_written_out():
    expected = np.array([[3, 4], [100, 0.5]], np.float32)
    actual = np.array([[3, 4], [98, 1]], np.float32)
    found = measure(expected, actual).difference("F32", "Q8_0")
    assert (found.shape, found.expected.type, found.actual.type) == ((2, 2), "F32", "Q8_0")
    assert (found.max_abs_error, found.max_abs_index) == (2, (1, 0))
    assert (found.max_rel_error, found.max_rel_index) == (0.5, (1, 1))
    assert found.mean_abs_error == 2.5 / 4
    assert found.cosine == pytest.approx(9825.5 / math.sqrt(10025.25 * 9630), abs=1e-12)
    assert found.actual.sha256 == hashlib.sha256(actual.tobytes()).hexdigest()


def test_indices_and_hashes_hold_across_chunks_and_strides():
    expected = np.random.default_rng(0).standard_normal((300, 200, 3)).T
    actual = expected.copy()
    actual[2, 150, 7] += 1
    found = measure(expected, actual).difference("a", "b")
    assert found.max_abs_index == found.max_rel_index == (2, 150, 7)
    assert found.expected.sha256 == hashlib.sha256(expected.tobytes()).hexdigest()


@pytest.mark.parametrize("special", [(1, 2), (-np.inf, -np.inf), (-np.inf, 0), (1, np.nan), (1e30, 2e30)])
@pytest.mark.parametrize("size", [1, 1e-24])
def test_brief_meters_of_parts_give_the_full_figures(special, size):
    sides = np.random.default_rng(0).standard_normal((2, 300, 512), np.float32) * np.float32(size)
    sides[:, 250, 3] = special
    full, brief, later = measure(*sides, masks=True), *(Meter((300, 512), True, brief=True) for _ in range(2))
    brief.add(*sides[:, :100])
    later.add(*sides[:, 100:])
    brief.extend(later)
    np.testing.assert_allclose([brief.row_errors, brief.row_norms], [full.row_errors, full.row_norms], rtol=1e-5)
    wanted, found = full.difference("a", "b"), brief.difference("a", "b")
    assert (found.expected, found.actual) == tuple(replace(x, sha256=None) for x in (wanted.expected, wanted.actual))
    assert found.max_abs_index == wanted.max_abs_index
    assert found.mean_abs_error == pytest.approx(wanted.mean_abs_error, rel=1e-5, abs=0)
    assert (found.cosine, brief.gain) == pytest.approx((wanted.cosine, full.gain), abs=1e-5)


@pytest.mark.parametrize(
    ("tap", "expected", "actual", "agrees"),
    [
        ("blk.0.scores", -np.inf, -np.inf, True),
        ("blk.0.scores", -np.inf, -1e30, False),
        ("blk.0.scores", np.inf, np.inf, False),
        ("blk.0.probs", -np.inf, -np.inf, False),
        ("blk.0.probs", np.nan, np.nan, False),
        ("blk.0.probs", 1.0, np.nan, False),
        ("blk.0.probs", 1.0, 3e38, False),
    ],
)
def test_only_a_shared_mask_may_be_nonfinite(tap, expected, actual, agrees):
    sides = np.ones((2, 2, 3, 3), np.float32)
    sides[:, 1, 2, 0] = expected, actual
    comparison = compare_tap("step", tap, "p", *sides, profile="float32", limit=1e-5)
    assert (comparison.within_limit, comparison.position) == (agrees, None if agrees else 2)
    seen = comparison.difference.actual
    assert (seen.nan_count, seen.inf_count) == (np.isnan(actual), np.isinf(actual))
