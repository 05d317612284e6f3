import re

import numpy as np
import pytest

from logitproof.families import MODEL_TYPES
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.model.checkpoint import text_model_name, with_shards_joined
from logitproof.model.model import open_model


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_writing_the_weights_gives_back_the_tensors_that_transformers_saved(family_checkpoint, model_type):
    model = open_model(family_checkpoint(model_type))
    stored = with_shards_joined(read_checkpoint_tensors(model.path))
    saved = {model.settings.own_name(text_model_name(name)): tensor for name, tensor in stored.items()}
    # An n-gram hash is read as a setting.
    no_weight = r"pooler\..*|model\.visual\..*|.*\.ple_embedding\.(layer_multipliers|ngram_heads_.*)"
    saved = {name: tensor for name, tensor in saved.items() if not re.fullmatch(no_weight, name)}
    stacks = model.stacks(model.settings.tensor_map(in_gguf=False, present=saved))
    assert stacks.keys() == saved.keys()
    for name, stack in stacks.items():
        written = stack.join(model.weights.lazy, lambda rows, _: rows)
        assert stack.shape == saved[name].shape
        # A_log comes back through an exponential and a logarithm.
        np.testing.assert_allclose(
            written.ravel(), saved[name].rows().ravel(), 0, 3e-7 * ("A_log" in name), err_msg=name
        )
