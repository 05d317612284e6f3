from logitproof.graph.weight_cache import WeightCache


def is_kept(cache, key, nbytes):
    return cache.get(key, nbytes, object) is cache.get(key, nbytes, object)


def test_shared_caches_stay_within_one_budget():
    small, first, second = (WeightCache(100, permanent=each, shared=True) for each in (True, False, False))
    kept = small.get("a", 60, object)
    with first.for_one_block(), second.for_one_block():
        assert is_kept(first, "a", 70)
        assert not is_kept(second, "a", 70)
        assert small.get("a", 60, object) is not kept
    assert is_kept(small, "a", 60)


def test_a_matrix_of_over_a_quarter_of_the_budget_is_worth_keeping_only_if_it_is_there():
    cache = WeightCache(100, permanent=True)
    assert cache.is_worth_keeping("small", 25) and not cache.is_worth_keeping("head", 26)
    cache.get("head", 26, object)
    assert cache.is_worth_keeping("head", 26)
