import pytest

from logitproof.engines.executor import batches, block_by_block, run_to_end
from logitproof.graph.weight_cache import WeightCache


def reading(cache, decoded, blocks):
    """Makes a pass whose every block reads two weights of ten bytes."""
    for block in range(blocks):
        for name in (f"{block}.up", f"{block}.down"):
            cache.get(name, 10, lambda name=name: decoded.append(name))
        yield block


@pytest.mark.parametrize("parallel", [False, True])
def test_a_weight_is_decoded_once_for_all_prompts_if_it_fits(parallel):
    for budget, expected in ((20, ["down", "up"]), (10, ["down", "down", "down", "up"])):
        cache, decoded = WeightCache(budget), []
        passes = {prompt: reading(cache, decoded, 2) for prompt in "abc"}
        assert run_to_end(passes, [cache], parallel=parallel) == {"a": 1, "b": 1, "c": 1}
        assert sorted(decoded) == [f"{block}.{name}" for block in range(2) for name in expected]
        assert not cache.can_keep("1.up", 10)


def test_passes_may_end_early_or_be_closed():
    cache = WeightCache(20)
    passes = {prompt: reading(cache, [], blocks) for prompt, blocks in (("short", 1), ("closed", 3), ("long", 3))}
    seen = []
    for results in block_by_block(passes, [cache]):
        seen.append(list(results))
        if results["long"] == 1:
            passes["closed"].close()
    assert seen == [["short", "closed", "long"], ["closed", "long"], ["long"]]


def test_batches_keep_the_order_and_the_limit():
    assert batches(["aa", "b", "cc", "ddddd", "e"], len, 3) == [["aa", "b"], ["cc"], ["ddddd"], ["e"]]
