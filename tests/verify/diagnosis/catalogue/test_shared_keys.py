from copy import deepcopy

import pytest
import torch

from logitproof import api
from tests.tiny import TOKEN_IDS, quick_only, rewrite_gguf
from tests.traces import BLOCKS, bench_of, saved

SHARING, LENDER = 3, 1


@pytest.fixture(scope="module")
def unshared(tmp_path_factory, family_checkpoint):
    """A Gemma 4 file, the trace of an engine whose last block makes its own keys, and the weights that it used."""
    source, file = family_checkpoint("gemma4_text"), tmp_path_factory.mktemp("shared") / "m.gguf"
    api.convert(source, file)
    bench, tensors = bench_of(source), {}
    own, lender = (bench.module(layer, "q", parent=True) for layer in (SHARING, LENDER))
    assert own.is_kv_shared_layer
    own.is_kv_shared_layer, own.v_norm = False, deepcopy(lender.v_norm)
    for name, stored in {"k_proj": "attn_k", "k_norm": "attn_k_norm", "v_proj": "attn_v"}.items():
        setattr(own, name, module := deepcopy(getattr(lender, name)))
        if module:
            module.weight.copy_(torch.flipud(module.weight))
            tensors[f"blk.{SHARING}.{stored}.weight"] = module.weight.numpy()
    return file, bench.engine.trace(TOKEN_IDS), tensors


@pytest.mark.parametrize("roles", quick_only([None, list(BLOCKS), ["logits"]], None))
def test_keys_from_the_blocks_unused_weights_are_reproduced(tmp_path, unshared, roles):
    file, taps, tensors = unshared
    as_published = rewrite_gguf(file, tmp_path / "m.gguf", tensors=tensors)
    (found,) = api.verify(as_published, engine=saved(tmp_path, taps, roles)).findings
    assert (found.cause, found.layer, "should share an earlier block's" in found.detail) == (
        "cache_state",
        SHARING,
        True,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("has_keys", "cause"), [(False, "unknown"), (True, "cache_state")])
def test_without_those_weights_the_block_is_still_pointed_out(tmp_path, unshared, has_keys, cause):
    file, taps, _ = unshared
    kept = {tap: values for tap, values in taps.items() if tap != f"blk.{LENDER}.k"}
    # With the lender's very values, they would be taken for the lender's keys.
    own = {f"blk.{SHARING}.k": taps[f"blk.{LENDER}.k"][::-1].copy()} if has_keys else {}
    found = api.verify(file, engine=saved(tmp_path, kept | own, None)).findings[0]
    assert (found.cause, found.layer) == (cause, SHARING)
    assert f"Block {SHARING} should attend with the keys and values of block {LENDER}" in found.detail
