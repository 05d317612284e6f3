import pytest
import torch

from tests.tiny import places


@pytest.mark.parametrize(("shift", "cause"), [(1, "norm_offset"), (-1, "norm_offset"), (1.05, "unknown")])
def test_a_gain_that_was_shifted_through_bfloat16_is_named(verify_changed, shift, cause):
    def shifted(gains):
        return (torch.tensor(gains) + shift).bfloat16().float().numpy()

    result = verify_changed(tensors={"blk.1.ffn_norm.weight": shifted})
    assert places(result) == [("file", cause, "blk.1.ffn_norm")]
