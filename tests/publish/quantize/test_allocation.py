from itertools import product
from random import Random

import pytest

from logitproof.publish.quantize.allocation import Offer, allocate


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_is_the_cheapest_of_all_that_fit(seed):
    random = Random(seed)
    offers = {name: [Offer(kind, random.randrange(1, 900), random.random()) for kind in "wxyz"] for name in "abcde"}
    budget = sum(min(each.bytes for each in own) for own in offers.values()) + random.randrange(1500)
    fitting = (mix for mix in product(*offers.values()) if sum(each.bytes for each in mix) <= budget)
    assert tuple(allocate(offers, budget).values()) == min(fitting, key=lambda mix: sum(each.cost for each in mix))


def test_the_last_byte_of_a_large_budget_is_spent():
    offers = {name: [Offer("small", 10**9, 1), Offer("large", 2 * 10**9 + 1, 0)] for name in "abc"}
    for spare, large in ((3, 3), (2, 2)):
        assert [each.type for each in allocate(offers, 6 * 10**9 + spare).values()].count("large") == large
