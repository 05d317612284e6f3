"""A head of a delta net can nearly cancel, and then rounding alone moves a token far, though rarely."""

import numpy as np
import pytest

from logitproof import api
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.recording import Recording
from logitproof.engines.rounding import Rounding
from logitproof.formats.gguf_reader import read_gguf
from logitproof.graph.taps import role_of
from logitproof.model.model import open_model
from logitproof.verify.judges.noise import Noise
from logitproof.verify.judges.noise_judge import NoiseJudge
from logitproof.verify.judges.spans import spans_of
from tests.tiny import rewrite_gguf

TOKEN_IDS = np.random.default_rng(0).integers(0, 500, 96).tolist()
# About one seed in 700 sets off a jump that eight ordinary draws miss.
SEED_WITH_A_JUMP = 57


def forgetful(folder, checkpoint):
    """A head that forgets at once gives its value times the product of its query and its key, which may be near 0."""
    api.convert(checkpoint, file := folder / "m.gguf", type="q4_0")
    rates = {name: lambda x: np.full_like(x, -50) for name in read_gguf(file).tensors if name.endswith("ssm_a")}
    return NumpyBackend(open_model(rewrite_gguf(file, folder / "forgetful.gguf", tensors=rates)))


def rounded_logits(reference, seed):
    noise, inputs = Noise(seed), [tap for tap in reference.taps() if role_of(tap) in ("attn_norm", "ffn_norm")]
    edits = dict.fromkeys(inputs, lambda x: noise.of_rounding(x, "int8_block32"))
    return reference.trace(TOKEN_IDS, ["logits"], edits)["logits"]


def is_within_limit(reference, logits):
    with Recording(reference, Rounding(like_ggml=True), [len(TOKEN_IDS)]) as shown:
        shown.add("logits", logits)
        (span,) = spans_of(shown, "", TOKEN_IDS)
        return NoiseJudge(shown).judge(reference, span, (), ["logits"])[0].within_limit


@pytest.mark.slow
def test_a_token_that_rounding_makes_jump_is_no_fault_but_a_wrong_token_is(tmp_path, family_checkpoint, monkeypatch):
    reference = forgetful(tmp_path, family_checkpoint("qwen3_5_text"))
    logits = rounded_logits(reference, SEED_WITH_A_JUMP)
    assert is_within_limit(reference, logits)
    assert not is_within_limit(reference, np.concatenate([logits[:40], logits[41:42], logits[41:]]))
    monkeypatch.setattr(NoiseJudge, "_could_be_a_jump", lambda *_: False)
    assert not is_within_limit(reference, logits)
