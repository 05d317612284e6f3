import numpy as np
import pytest
import torch
import transformers

from logitproof import api
from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.passes import StreamedPass, streamed_outputs
from logitproof.errors import InputError
from logitproof.families import MODEL_TYPES
from logitproof.model.model import open_model
from tests.tiny import TOKEN_IDS


class Gradients:
    """Sums the gradient of each matrix."""

    def __init__(self):
        self.sums = {}

    def product(self, name, x, gradient, x_gradient):
        self.sums[name] = self.sums.get(name, 0) + (gradient.T @ x).cpu()

    def lookup(self, name, numbers, gradient):
        self.sums[name] = gradient.cpu()


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_outputs_are_those_of_the_numpy_reference(family_checkpoint, model_type, device_name):
    model, sequences = open_model(source := family_checkpoint(model_type)), [TOKEN_IDS, TOKEN_IDS[3:14]]
    outputs = list(streamed_outputs(model, list(map(np.array, sequences)), Device(device_name)))
    for token_ids, found in zip(sequences, outputs, strict=True):
        (wanted,) = api.open_model(source).trace(token_ids, taps=[model.graph.output]).values()
        assert np.linalg.norm(found - wanted) < 1e-4 * np.linalg.norm(wanted)


@pytest.mark.parametrize("room", [0, 2**30], ids=["on disk", "in memory"])
def test_the_gradients_are_those_of_transformers(tmp_path, checkpoint, monkeypatch, device_name, room):
    at_logits = torch.randn(len(TOKEN_IDS), 320, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr("logitproof.engines.streamed.passes._gradients_at_logits", lambda x, _: [at_logits.to(x)])
    device = Device(device_name)
    device.matrix_elements = 1000
    passing = StreamedPass(open_model(checkpoint), [np.array(TOKEN_IDS)], device, room, tmp_path)
    passing.forward(keep=True)
    assert any(tmp_path.iterdir()) == (room == 0)
    passing.backward(weight_observer=(found := Gradients()))
    network = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    network(torch.tensor([TOKEN_IDS])).logits[0].backward(at_logits)
    first = network.model.layers[0]
    for name, module in {
        "logits": network.lm_head,
        "blk.0.q": first.self_attn.q_proj,
        "blk.0.up": first.mlp.up_proj,
    }.items():
        torch.testing.assert_close(found.sums[name], module.weight.grad, atol=1e-3, rtol=1e-3)


def test_too_little_memory_is_refused_with_what_is_needed(checkpoint):
    with pytest.raises(InputError, match=r"budget of 1M is too small: a pass over \d+ tokens needs \d"):
        next(streamed_outputs(open_model(checkpoint), [np.array(TOKEN_IDS)], Device("cpu", memory=10**6)))
