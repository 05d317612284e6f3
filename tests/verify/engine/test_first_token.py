import numpy as np
import pytest

from logitproof import api
from tests.tiny import TOKEN_IDS, rewrite_gguf, warned
from tests.traces import bench_of, saved

BOS = 1


@pytest.mark.parametrize(
    ("adds_bos", "opening", "start", "warns"),
    [
        (True, [], 0, True),
        (True, [BOS], 0, False),
        (True, [BOS, BOS], 0, True),
        (True, [], 9, False),
        (False, [], 0, False),
    ],
)
def test_a_trace_is_to_start_with_one_bos(tmp_path, checkpoint, converted, adds_bos, opening, start, warns):
    file = rewrite_gguf(converted(), tmp_path / "m.gguf", {"tokenizer.ggml.add_bos_token": adds_bos})
    token_ids = [*opening, *TOKEN_IDS]
    taps, positions = bench_of(checkpoint).engine.trace(token_ids), np.arange(len(token_ids)) + start
    result = api.verify(file, engine=saved(tmp_path, taps, token_ids=token_ids, positions=positions))
    assert (result.verdict, warned(result)) == ("pass", [("engine", "bos")] if warns else [])
