from random import Random

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from logitproof import api
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.graph.taps import role_of
from logitproof.model.model import open_model
from logitproof.results.logits import log_probabilities
from tests.tiny import TOKEN_IDS, quick_only

SOME = {"all": None, "blocks": ("resid_post", "logits"), "few": ("q", "act", "attn_out", "logits")}


@pytest.fixture
def judged(tmp_path, checkpoint, converted):
    def judge(roles, dtype=torch.float32, **changes):
        config = transformers.AutoConfig.from_pretrained(checkpoint)
        config.rope_parameters |= changes
        taps = TransformersBackend(open_model(checkpoint), config).trace(TOKEN_IDS)
        kept = [tap for tap, x in taps.items() if x.ndim == 2 and (roles is None or role_of(tap) in roles)]
        # The names say nothing, not even the order.
        names = {tap: f"t{number}" for number, tap in enumerate(Random(0).sample(kept, len(kept)))}
        tensors = {names[tap]: torch.tensor(taps[tap]).to(dtype)[None].contiguous() for tap in kept}
        safetensors.torch.save_file(tensors | {"token_ids": torch.tensor(TOKEN_IDS)}, tmp_path / "t.safetensors")
        return api.verify(converted(), engine=tmp_path / "t.safetensors"), names

    return judge


@pytest.mark.parametrize("dtype", quick_only([torch.float32, torch.bfloat16], torch.float32))
@pytest.mark.parametrize("shown", SOME)
def test_each_tensor_is_found_by_its_values(judged, shown, dtype):
    result, names = judged(SOME[shown], dtype)
    assert (result.verdict, result.details["pairs"]) == ("pass", names)
    assert f"{names['logits']!r} is logits" in str(result.summary) or shown == "all"


@pytest.mark.parametrize("shown", quick_only(list(SOME), "all"))
def test_a_fault_is_named_in_the_engines_own_words(judged, shown):
    result, names = judged(SOME[shown], rope_theta=1e4)
    (found,) = result.findings
    assert (found.cause, found.layer) == ("rope_base", 0)
    assert result.details["pairs"].items() <= names.items()
    assert found.tap not in names or f"The trace calls it {names[found.tap]!r}." in found.detail


def test_a_last_tensor_that_is_wrong_is_never_left_out_of_a_pass(tmp_path, checkpoint, converted):
    taps = TransformersBackend(open_model(checkpoint)).trace(TOKEN_IDS)
    np.savez(tmp_path / "t.npz", token_ids=TOKEN_IDS, a=taps["blk.0.resid_post"], b=1.2 * taps["blk.1.resid_post"])
    result = api.verify(converted(), engine=tmp_path / "t.npz")
    assert (result.verdict, "The trace's 'b'" in str(result.not_checked)) == ("inconclusive", True)


def test_log_probabilities_are_not_taken_for_wrong_logits(tmp_path, checkpoint, converted):
    taps = TransformersBackend(open_model(checkpoint)).trace(TOKEN_IDS)
    np.savez(tmp_path / "t.npz", token_ids=TOKEN_IDS, a=taps["blk.1.resid_post"], b=log_probabilities(taps["logits"]))
    assert api.verify(converted(), engine=tmp_path / "t.npz").findings == []
