from math import nan

from logitproof.steering.effect import first_near_best


def test_the_first_choice_that_is_nearly_the_best():
    assert first_near_best({1: 0.5, 2: 0.73, 3: 0.8, 4: 0.79}, 0.9) == 2
    assert first_near_best({1: nan, 2: -0.3, 3: -0.1}, 0.9) == 3
