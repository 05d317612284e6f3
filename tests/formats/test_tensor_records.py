import numpy as np

from logitproof.formats.tensor_records import tensor_records
from logitproof.formats.traces import write_trace


def test_quantized_strides_step_by_block(converted):
    record = next(each for each in tensor_records(converted("q8_0")) if each.name == "blk.0.ffn_down.weight")
    assert (record.type, record.shape, record.strides) == ("Q8_0", [64, 96], [3 * 34, 34])


def test_both_trace_formats_list_the_same_tensors(tmp_path):
    listed = []
    for name in ("t.npz", "t.safetensors"):
        write_trace(tmp_path / name, [1, 2], {"blk.0.probs": np.arange(24.0).reshape(4, 3, 2).T})
        listed.append({each.name: each for each in tensor_records(tmp_path / name)})
    assert listed[0] == listed[1]
    assert listed[0]["blk.0.probs"].strides == [96, 32, 8]
