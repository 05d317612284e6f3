import pytest
import torch

from logitproof import api
from logitproof.contract.planting.in_engines import gate_and_up_split_the_other_way
from tests.tiny import TOKEN_IDS
from tests.traces import bench_of, saved


def named(tmp_path, bench):
    (found,) = api.verify(bench.source.path, engine=saved(tmp_path, bench.engine.trace(TOKEN_IDS))).findings
    return found.cause, found.layer, found.detail.partition("a fused tensor as if ")[2].partition(".")[0]


@pytest.mark.parametrize(
    ("model_type", "how"),
    [
        ("gpt_oss", "follow one another, where they alternate row by row"),
        ("phi3", "alternate row by row, where they follow one another"),
    ],
)
def test_gate_and_up_that_are_split_the_other_way_are_named(tmp_path, family_checkpoint, model_type, how):
    layer = gate_and_up_split_the_other_way(bench := bench_of(family_checkpoint(model_type)))
    assert named(tmp_path, bench) == ("fused_layout", layer, f"gate and up were to {how}")


def test_q_k_and_v_that_alternate_and_are_read_as_thirds_are_named(tmp_path, family_checkpoint):
    bench = bench_of(family_checkpoint("gpt_neox"))
    for values in bench.module(1, "q").parameters():
        thirds = values.clone().unflatten(0, (3, bench.config.num_attention_heads, -1))
        values.copy_(torch.transpose(thirds, 0, 1).flatten(0, 2))
    how = "q, k and v were to follow one another, where they alternate for each key head"
    assert named(tmp_path, bench) == ("fused_layout", 1, how)
