"""A model that does not stay in memory takes its prompts through each block together, with the same result."""

from collections import Counter

import numpy as np
import pytest

from logitproof import api
from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.formats.gguf_reader import read_gguf
from logitproof.graph import weights
from tests.tiny import assigned, places, rewrite_gguf, write_checkpoint

# This holds one block of the small model, and not all of it.
ROOM = 200_000


def both_ways(monkeypatch, file, **options):
    one_by_one = api.verify(file, **options)
    monkeypatch.setattr(weights, "KEPT_BYTES", ROOM)
    return one_by_one, api.verify(file, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "tensors", "has_source"),
    [
        ({}, {}, True),
        ({}, {}, False),
        ({"llama.rope.freq_base": 100.0}, {}, True),
        ({}, {"blk.1.ffn_norm.weight": assigned(0, np.nan)}, True),
    ],
)
def test_nothing_is_judged_differently(tmp_path, monkeypatch, checkpoint, converted, keys, tensors, has_source):
    file = rewrite_gguf(converted("q4_0"), tmp_path / "file.gguf", keys, tensors)
    small, large = both_ways(monkeypatch, file, source=checkpoint if has_source else None)
    assert (large.headline, places(large), large.not_checked) == (small.headline, places(small), small.not_checked)
    assert large.metrics == pytest.approx(small.metrics, rel=0.05, abs=1e-6, nan_ok=True)
    assert Counter((x.prompt, x.tap) for x in large.comparisons) == Counter(
        (x.prompt, x.tap) for x in small.comparisons
    )


@pytest.mark.slow
def test_an_engines_fault_is_found_either_way(tmp_path, monkeypatch, converted):
    other = rewrite_gguf(converted(), tmp_path / "other.gguf", {"llama.rope.freq_base": 1000.0})
    start = LlamaCppBackend.__init__

    def on_the_other_file(self, model, *arguments):
        start(self, model, *arguments)
        self.runner.file = read_gguf(other)

    monkeypatch.setattr(LlamaCppBackend, "__init__", on_the_other_file)
    small, large = both_ways(monkeypatch, converted())
    assert places(large) == places(small) == [("engine", "rope_base", "blk.0.q_rope")]


def test_more_prompts_unpack_no_matrix_more_often(tmp_path, monkeypatch):
    api.convert(source := write_checkpoint(tmp_path / "m"), file := tmp_path / "m.gguf", type="q4_0")
    monkeypatch.setattr(weights, "KEPT_BYTES", ROOM)
    rows, reads = weights.Weight.rows, Counter()
    monkeypatch.setattr(weights.Weight, "rows", lambda self, *at: reads.update([self.stored.name]) or rows(self, *at))
    api.verify(file, source=source)
    # The file is read to compare it, for its own pass, to judge the prompts, and to judge the other ways of running.
    assert (reads["blk.1.ffn_up.weight"], reads["model.layers.1.mlp.up_proj.weight"]) == (4, 2)
