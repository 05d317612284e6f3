import numpy as np

from logitproof.engines.any_family.index import ValueIndex

RANDOM = np.random.default_rng(0)
OURS, OTHER, ERRORS = RANDOM.standard_normal((3, 37, 48), np.float32)


def test_a_value_is_found_in_another_order_of_columns_and_through_rounding():
    order = np.random.default_rng(1).permutation(48)
    index = ValueIndex({"other": OTHER, "similar": OURS + OTHER / 5, "moved": (OURS + ERRORS / 200)[:, order]}, 37)
    found = index.nearest(OURS)
    assert (found.name, found.order.tolist()) == ("moved", order.argsort().tolist())
    assert found.distance < 0.01
    assert index.nearest(OURS, excluded={"moved"}).name == "similar"


def test_a_multiple_is_alike_and_a_copy_counts_once():
    index = ValueIndex({"other": OTHER, "large": 50 * OURS, "copy": 50 * OURS, "narrow": OURS[:, :8]}, 37)
    assert [each.name for each in index.alike(OURS, ())] == ["large"]
    assert index.repeats == {"copy": "large"}
