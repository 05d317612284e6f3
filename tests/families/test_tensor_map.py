import numpy as np
import pytest

from logitproof.families import MODEL_TYPES
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.model.model import open_model


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_writing_the_weights_gives_back_the_tensors_that_transformers_saved(family_checkpoint, model_type):
    model = open_model(family_checkpoint(model_type))
    saved = {model.settings.own_name(name): x for name, x in read_checkpoint_tensors(model.path).items()}
    saved = {name: tensor for name, tensor in saved.items() if not name.startswith("pooler.")}
    stacks = model.stacks(model.settings.tensor_map(in_gguf=False, present=saved))
    assert stacks.keys() == saved.keys()
    for name, stack in stacks.items():
        written = stack.join(model.weights.lazy, lambda rows, _: rows)
        assert stack.shape == saved[name].shape
        # A_log comes back through an exponential and a logarithm.
        np.testing.assert_allclose(
            written.ravel(), saved[name].rows().ravel(), 0, 3e-7 * ("A_log" in name), err_msg=name
        )
