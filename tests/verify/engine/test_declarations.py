import numpy as np
import pytest

from logitproof import api
from logitproof.contract.planting.narrow_engines import as_bfloat16
from tests.tiny import TOKEN_IDS
from tests.traces import bench_of, saved


@pytest.mark.slow
def test_undeclared_rounding_is_one_finding_whose_advice_gives_a_pass(tmp_path, checkpoint):
    as_bfloat16(bench := bench_of(checkpoint))
    taps = bench.engine.trace(TOKEN_IDS)
    (found,) = api.verify(checkpoint, engine=saved(tmp_path, taps)).findings
    assert (found.cause, "declare `precision: bfloat16`" in found.remedy) == ("unknown", True)
    assert api.verify(checkpoint, engine=saved(tmp_path, taps, precision="bfloat16")).verdict == "pass"


@pytest.mark.slow
def test_no_declaration_is_advised_that_would_leave_a_later_tap_wrong(tmp_path, checkpoint):
    as_bfloat16(bench := bench_of(checkpoint))
    taps = bench.engine.trace(TOKEN_IDS)
    taps["logits"] = taps["logits"] + np.random.default_rng(0).normal(0, 0.5, taps["logits"].shape)
    result = api.verify(checkpoint, engine=saved(tmp_path, taps))
    assert (result.verdict, "declar" in str(result.findings)) == ("fail", False)
