"""The scalar oracle against closed forms."""

import math

from pytest import approx

from logitproof.contract import scalar


def test_closed_forms():
    assert scalar.matmul([[1, 2]], [[3, 4], [5, 6], [0, -1]]) == [[11, 17, -2]]
    assert scalar.rms_norm([[3, 4]], [1, 10], 3.5) == [[0.75, 10]]
    assert scalar.softmax([[0, math.log(3), -math.inf]])[0] == approx([0.25, 0.75, 0])
    assert scalar.silu([[0, math.log(3), -math.log(3)]])[0] == approx([0, 0.75 * math.log(3), -0.25 * math.log(3)])
    assert scalar.mix([[[0.25, 0.75]], [[1, 0]]], [[4, 8], [0, 4]], 2) == [[1, 5, 4, 8]]


def test_rope_pairs_the_halves_and_slows_by_the_base():
    turned = scalar.rope([[1, 1, 0, 0]], head_size=4, base=100, start=2)
    assert turned[0] == approx([math.cos(2), math.cos(0.2), math.sin(2), math.sin(0.2)])


def test_a_query_sees_the_cached_keys_and_itself():
    keys = [[2, 0, 0, 0], [4, 0, 0, 0], [6, 0, 0, 0]]
    assert scalar.masked_scores([[1, 0, 0, 0]] * 2, keys, 4) == [[[1, 2, -math.inf], [1, 2, 3]]]
