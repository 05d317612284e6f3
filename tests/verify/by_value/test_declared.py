import numpy as np
import pytest
import transformers

from logitproof.formats.gguf_reader import read_gguf
from logitproof.verify.by_value.declared import differing_settings
from tests.tiny import rewrite_gguf


@pytest.mark.parametrize(("stored", "original", "count"), [(3.0, 4096, 0), (999.0, 4096, 1), (3.0, 2048, 1)])
def test_longropes_tables_are_compared_though_no_prompt_reaches_them(tmp_path, converted, stored, original, count):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "long_factor": [3.0] * 48, "short_factor": [1.0] * 48}
    config = transformers.Phi3Config(rope_parameters=rope, max_position_embeddings=8192)
    tables = {"rope_factors_long.weight": np.full(48, stored, np.float32)}
    tensors = read_gguf(rewrite_gguf(converted(), tmp_path / "m.gguf", tensors=tables)).tensors
    found = differing_settings({"rope.scaling.original_context_length": original}, config, tensors)
    assert [each.cause for each in found] == ["rope_scaling"] * count
