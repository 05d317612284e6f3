from dataclasses import replace

import numpy as np
import pytest

from logitproof.graph.weights import HeldWeight
from logitproof.model.model import open_model
from logitproof.verify.file.weights import rounding
from logitproof.verify.file.weights.rounding import WeightPair, compare_weight


@pytest.mark.parametrize("type_name", ["f32", "f16", "q8_0", "q4_0"])
def test_a_brief_comparison_finds_one_changed_weight_at_the_same_size(monkeypatch, checkpoint, converted, type_name):
    source, stored = (open_model(each).weights.lazy["blk.0.up"] for each in (checkpoint, converted(type_name)))
    outcomes = set()
    for change in (0, *np.geomspace(1e-9, 1, 40), np.nan, np.inf):
        values = stored.values().copy()
        values[9, 33] += change
        pair = WeightPair("blk.0.up", source, HeldWeight(stored.stored, held=values))
        full = compare_weight(pair)
        with monkeypatch.context() as patch:
            patch.setattr(rounding, "LEAST_BRIEF_WEIGHTS", 0)
            brief = compare_weight(pair)
        passes = full.comparison.within_limit
        assert (brief.comparison.within_limit, brief.reversals) == (passes, full.reversals)
        assert (brief.comparison.difference.actual.sha256 is None) == passes
        assert passes or replace(brief.comparison, error=0) == replace(full.comparison, error=0)
        outcomes.add(passes)
    assert outcomes == {True, False}
