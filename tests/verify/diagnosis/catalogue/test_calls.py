"""transformers with its own cache is the engine, and the cache is damaged between two calls."""

import numpy as np
import pytest
import torch
import transformers

from logitproof import api
from tests.tiny import TOKEN_IDS

EDGE = 15


def each_layer(name, change):
    def damage(cache):
        for layer in cache.layers:
            held = getattr(layer, name, None)
            for values in filter(torch.is_tensor, held.values() if isinstance(held, dict) else [held]):
                values.copy_(change(values))

    return damage


@pytest.fixture
def judged(tmp_path, family_checkpoint):
    def judge(model_type, damage, **declared):
        network = transformers.AutoModelForCausalLM.from_pretrained(family_checkpoint(model_type), dtype=torch.float32)
        taps = {}
        for layer, block in enumerate(network.model.layers):
            rows = taps.setdefault(f"blk.{layer}.resid_post", [])
            block.register_forward_hook(lambda _, __, x, rows=rows: rows.append(x[0].numpy().copy()))
        with torch.no_grad():
            cache = network(torch.tensor([TOKEN_IDS[:EDGE]]), use_cache=True).past_key_values
            damage(cache)
            network(torch.tensor([TOKEN_IDS[EDGE:]]), past_key_values=cache)
        np.savez(tmp_path / "t.npz", token_ids=TOKEN_IDS, **{tap: np.vstack(x) for tap, x in taps.items()}, **declared)
        return api.verify(family_checkpoint(model_type), engine=tmp_path / "t.npz")

    return judge


@pytest.mark.parametrize("declared", [{"chunks": "15,9"}, {}])
@pytest.mark.parametrize(
    ("model_type", "name", "change", "words"),
    [
        ("qwen3_5_text", "recurrent_states", torch.zeros_like, "without the recurrent state."),
        ("qwen3_5_text", "conv_states", torch.zeros_like, "without the convolution's last inputs"),
        ("qwen3_5_text", "recurrent_states", lambda x: x.mT.reshape(x.shape).clone(), "two axes exchanged"),
    ],
)
def test_a_state_that_is_wrongly_carried_is_named(judged, model_type, name, change, words, declared):
    (found,) = judged(model_type, each_layer(name, change), **declared).findings
    assert (found.cause, found.position, words in found.detail) == ("cache_state", EDGE, True)


@pytest.mark.slow
def test_a_sound_cache_passes_and_any_damage_to_it_shows_at_the_edge(judged):
    assert judged("llama", lambda _: None, chunks=[15, 9]).verdict == "pass"
    (found,) = judged("llama", each_layer("keys", lambda x: x.roll(1, 2)), chunks="15, 9").findings
    assert (found.cause, found.position) == ("cache_state", EDGE)
