import numpy as np
import pytest

from logitproof import api
from logitproof.formats.gguf_reader import read_gguf
from logitproof.model.model import open_model
from tests.tiny import SOUND_PAIRS, assigned, rewrite_gguf


@pytest.mark.parametrize("name", [each for each in SOUND_PAIRS if each.endswith("-mtp")])
def test_a_prediction_block_is_compared_and_never_run(tmp_path, pairs, ids_file, name):
    path, plain = pairs / f"{name}.gguf", open_model(pairs / f"{name.removesuffix('-mtp')}.gguf")
    assert open_model(path).graph == plain.graph
    layer = plain.graph.layers
    tensor = f"blk.{layer}.nextn.eh_proj.weight"
    assert tensor in read_gguf(path).tensors
    damaged = rewrite_gguf(path, tmp_path / "m.gguf", tensors={tensor: assigned(np.s_[:4], 0)})
    result = api.verify(damaged, source=pairs / name, engine="none", prompts=ids_file)
    assert [(each.cause, each.layer) for each in result.findings] == [("tensor_corrupt", layer)]
