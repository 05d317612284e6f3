"""The case that the tool exists for, on the real SmolLM2-135M."""

import numpy as np
import pytest

from examples.leave_qk_in_source_order import leave_qk_in_source_order
from logitproof import api
from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.evidence.resolve import resolve_name
from logitproof.locations import CHECKOUT
from logitproof.model.model import open_model
from logitproof.report.terminal import render
from logitproof.results.logits import log_probabilities
from tests.headlines import verdicts
from tests.tiny import places, write_jsonl

pytestmark = pytest.mark.slow

TOKEN_IDS = [504, 3575, 282, 4649, 314]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    good, broken = (tmp_path_factory.mktemp("smollm2") / name for name in ("good.gguf", "broken.gguf"))
    api.convert("smollm2-135m", good)
    leave_qk_in_source_order(good, broken)
    yield good, broken
    good.unlink()
    broken.unlink()


def test_the_broken_file_picks_the_same_token_while_its_distribution_is_far_off(files):
    good, broken = files
    expected = log_probabilities(TransformersBackend(resolve_name("smollm2-135m").model).logits(TOKEN_IDS))

    def errors(path, cache_type):
        with LlamaCppBackend(open_model(path), cache_type) as engine:
            found = log_probabilities(engine.logits(TOKEN_IDS))
        assert found[-1].argmax() == expected[-1].argmax() == 260
        return np.abs(found - expected)

    # Rounding noise repeats only in its magnitude from one processor to the next.
    assert errors(good, "f32").max() < 3e-4
    half = errors(good, "f16").max(axis=1)
    assert 0.002 < half.min() < half.max() < 0.03
    wrong = errors(broken, "f32")
    assert wrong[0].max() < 3e-4
    assert wrong.max(axis=1)[1:] == pytest.approx([1.2, 3.5, 3.6, 4.2], abs=0.05)
    assert wrong[-1, 1217] == pytest.approx(0.955, abs=0.001)


def test_verify_blames_the_file_at_block_0_and_clears_the_engine(files, tmp_path):
    prompts = write_jsonl(tmp_path / "p.jsonl", {"token_ids": TOKEN_IDS})
    result = api.verify(files[1], source="smollm2-135m", prompts=prompts)
    assert (verdicts(result), places(result)) == ("engine: pass; file: fail", [("file", "rope_pairing", "blk.0.q")])
    assert render(result).partition("Cost:")[0] in (CHECKOUT / "README.md").read_text()
    assert result.metrics["file.tensors_differing"] == 60
    assert result.metrics["file.max_logprob_error"] == pytest.approx(4.2, abs=0.05)
