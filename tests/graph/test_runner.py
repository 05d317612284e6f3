from dataclasses import is_dataclass
from itertools import pairwise

import numpy as np
import pytest

from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.torch_backend import TorchBackend
from logitproof.families import MODEL_TYPES
from logitproof.graph import numpy_ops, torch_ops
from logitproof.model.model import open_model
from tests.tiny import DECODER_TYPES, TOKEN_IDS


def test_the_families_use_every_operator_and_both_tables_have_it(family_checkpoint):
    used = {type(step.op) for each in MODEL_TYPES for step in open_model(family_checkpoint(each)).graph.steps}
    assert used == numpy_ops.TABLE.keys() == torch_ops.TABLE.keys()
    assert all(map(is_dataclass, used))


@pytest.mark.slow
@pytest.mark.parametrize("reference", [NumpyBackend, TorchBackend])
@pytest.mark.parametrize("model_type", DECODER_TYPES)
def test_a_prompt_in_chunks_gives_the_logits_of_one_call(family_checkpoint, model_type, reference):
    backend = reference(open_model(family_checkpoint(model_type)))
    # The first chunk is past the length at which LongRoPE changes its table.
    edges = [0, 5, 6, 7, 15, len(TOKEN_IDS)]
    chunks = [backend.logits(TOKEN_IDS[start:end], start=start) for start, end in pairwise(edges)]
    np.testing.assert_allclose(np.concatenate(chunks), backend.logits(TOKEN_IDS), atol=5e-5)
