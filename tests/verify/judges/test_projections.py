from dataclasses import replace

import numpy as np
import pytest

from logitproof import api
from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.graph import weights
from logitproof.graph.operators import Product
from logitproof.model.model import open_model
from logitproof.verify.judges.judge import Judge
from logitproof.verify.judges.spans import spans_of
from tests.tiny import TOKEN_IDS, quick_only, write_checkpoint


def outcome(comparison):
    return comparison.within_limit, comparison.doubtful, comparison.position


@pytest.mark.parametrize("type_name", quick_only(["f32", "f16", "bf16", "q8_0", "q4_1", "q4_k_m"], "q8_0"))
def test_a_product_is_judged_as_it_is_in_full(tmp_path, monkeypatch, type_name):
    source = write_checkpoint(
        tmp_path / "m", hidden_size=256, intermediate_size=256, num_hidden_layers=1, mlp_bias=True
    )
    api.convert(source, file := tmp_path / "m.gguf", type=type_name)
    in_full = NumpyBackend(open_model(file))
    monkeypatch.setattr(weights, "KEPT_BYTES", 0)
    projecting, outcomes = NumpyBackend(open_model(file)), set()
    with LlamaCppBackend(in_full.model) as engine:
        span_of = {tap: each for each in spans_of(engine, "ids", TOKEN_IDS) for tap in each.taps}
        for tap in engine.model.graph.ops(Product):
            span = span_of[tap]
            assert Judge(engine).judge(projecting, span, only=tap)[0].projected
            one_value = np.zeros_like(values := span.taps[tap])
            one_value[17, 5] = np.linalg.norm(values[17])
            changes = [size * one_value for size in (*np.geomspace(3e-6, 0.3, 12), np.nan, 1e30)]
            for change in (*changes, 2e-5 * values, 0.008 * values):
                changed = replace(span, taps=span.taps | {tap: (values + change).astype(np.float32)})
                (wanted,), (found,) = (Judge(engine).judge(each, changed, only=tap) for each in (in_full, projecting))
                assert outcome(found) == outcome(wanted)
                assert found.within_limit or found.difference.actual == wanted.difference.actual
                outcomes.add((found.within_limit, found.projected))
    assert {(True, True), (False, False)} <= outcomes
