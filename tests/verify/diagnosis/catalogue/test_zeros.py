import pytest

from logitproof import api
from logitproof.contract.planting.in_engines import late_queries_left_unwritten
from logitproof.verify.diagnosis.search import Search
from tests.tiny import TOKEN_IDS, places
from tests.traces import BLOCKS, bench_of, saved


def test_an_embedding_that_was_never_loaded_is_told_once_and_with_no_search(tmp_path, monkeypatch, checkpoint):
    (bench := bench_of(checkpoint)).engine.network.get_input_embeddings().weight.zero_()
    trace = saved(tmp_path, bench.engine.trace(TOKEN_IDS), ("attn_out", "ffn_out", *BLOCKS))
    monkeypatch.delattr(Search, "among")
    (found,) = api.verify(checkpoint, engine=trace).findings
    assert (found.cause, "embedding that was never loaded" in found.detail) == ("zeroed", True)


@pytest.mark.parametrize(("roles", "tap"), [(None, "blk.0.q_rope"), (BLOCKS, "blk.0.resid_post")])
def test_rows_that_a_kernel_leaves_unwritten_are_named_shown_or_not(tmp_path, checkpoint, roles, tap):
    with (bench := bench_of(checkpoint)).patches:
        late_queries_left_unwritten(bench)
        trace = saved(tmp_path, bench.engine.trace(TOKEN_IDS), roles)
    assert places(api.verify(checkpoint, engine=trace)) == [("engine", "zeroed", tap)]


@pytest.mark.slow
def test_a_matrix_that_was_never_loaded_is_named_from_the_logits(tmp_path, checkpoint):
    (bench := bench_of(checkpoint)).module(1, "ffn_out").weight.zero_()
    (found,) = api.verify(checkpoint, engine=saved(tmp_path, bench.engine.trace(TOKEN_IDS), ["logits"])).findings
    assert (found.cause, found.layer, "weight for ffn_out" in found.detail) == ("zeroed", 1, True)
