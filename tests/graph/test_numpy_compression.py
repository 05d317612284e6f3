import numpy as np
import pytest

from logitproof.graph.compression import Select
from logitproof.graph.numpy_compression import choose_groups


@pytest.mark.parametrize(("favoured", "chosen"), [([1, 3], [1, 3]), ([2, 3], [1, 2]), ([-1, 1], [0, 1])])
def test_a_tie_lets_an_engine_choose_only_among_the_groups_that_tie(favoured, chosen):
    # Group 1 is the best, and the others score 0.
    query, keys = np.array([[1.0, 0]]), np.array([[-1.0, 0], [5, 0], [-2, 0], [-3, 0]])
    op = Select(group_size=1, count=2)
    groups, margins = choose_groups(op, np.array([3]), query, keys, favoured=np.array([favoured]), tie=1e-6)
    assert (groups.tolist(), margins.tolist()) == ([chosen], [0])
