import numpy as np
import pytest
import safetensors.torch
import torch

from logitproof.errors import InputError
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from tests.tiny import edit_json, write_checkpoint


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_shards_read_as_the_library_reads_them(tmp_path, dtype):
    folder = write_checkpoint(tmp_path / "m", dtype=dtype, shards=3)
    expected = {}
    for shard in folder.glob("*.safetensors"):
        expected |= safetensors.torch.load_file(shard)
    tensors = read_checkpoint_tensors(folder)
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(tensor.rows().reshape(tensor.shape), expected[name].float())


@pytest.mark.parametrize("name", ["absent.safetensors", "../other/model.safetensors"])
def test_a_shard_must_be_in_the_folder(tmp_path, name):
    write_checkpoint(tmp_path / "other")
    folder = write_checkpoint(tmp_path / "m", shards=2)
    edit_json(folder / "model.safetensors.index.json", weight_map={"x": name})
    with pytest.raises(InputError, match="is not in the folder"):
        read_checkpoint_tensors(folder)


def test_a_cut_file_is_refused(tmp_path):
    file = write_checkpoint(tmp_path / "m") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(InputError, match="not a whole safetensors file"):
        read_checkpoint_tensors(file.parent)


def test_pickles_are_not_loaded(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(InputError, match="pickled weights are never loaded"):
        read_checkpoint_tensors(tmp_path)
