import gguf
import pytest

from logitproof.contract.pairs.sources import CONFIGS


@pytest.mark.parametrize("name", CONFIGS)
def test_no_tensor_is_so_plain_that_losing_it_would_go_unseen(pairs, name):
    tensors = gguf.GGUFReader(pairs / f"{name}.gguf").tensors
    gains = [tensor for tensor in tensors if tensor.name.endswith("norm.weight")]
    assert [tensor.name for tensor in tensors if tensor.data.size > 1 and tensor.data.std() == 0] == []
    assert min(tensor.data.mean() for tensor in gains) > 0.5
