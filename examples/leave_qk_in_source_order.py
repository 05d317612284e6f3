"""Makes the broken file of the README: a copy of a llama GGUF whose Q and K rows were never permuted.

python examples/leave_qk_in_source_order.py GOOD.gguf BROKEN.gguf
"""

import shutil
import sys

import gguf


def leave_qk_in_source_order(good: str, broken: str) -> None:
    shutil.copyfile(good, broken)
    reader = gguf.GGUFReader(broken, "r+")
    heads = {
        "attn_q": reader.fields["llama.attention.head_count"].contents(),
        "attn_k": reader.fields["llama.attention.head_count_kv"].contents(),
    }
    for tensor in reader.tensors:
        if count := heads.get(tensor.name.split(".")[-2]):
            rows = tensor.data
            rows[:] = rows.reshape(count, -1, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
    reader.data.flush()


if __name__ == "__main__":
    leave_qk_in_source_order(*sys.argv[1:])
