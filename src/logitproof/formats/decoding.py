"""Decodes the bytes of any tensor type to float32, with NumPy."""

from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

FAST_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")
"""`blocks.py` unpacks these types faster, to the same bits as `decode`."""
_PLAIN_NUMBERS = {"F32": "<f4", "F64": "<f8", "I8": "<i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}


def decode(raw: NDArray[np.uint8], type_name: str) -> NDArray[np.float32]:
    """Returns a new array even for float32, because a view would hold a mapped file open for as long as it is kept."""
    if type_name == "BF16":
        # Several times faster than gguf's, and most checkpoints are read through here.
        widened: NDArray[np.uint32] = np.left_shift(raw.view("<u2"), 16, dtype=np.uint32)
        return widened.view(np.float32)
    # A damaged scale may decode to NaN; the comparison reports it.
    with np.errstate(all="ignore"):
        if type_name in _PLAIN_NUMBERS:
            return raw.view(_PLAIN_NUMBERS[type_name]).astype(np.float32)
        if type_name in ("Q1_0", "Q2_0"):
            return _decode_low_bits(raw, type_name)
        return gguf.dequantize(raw, gguf.GGMLQuantizationType[type_name])


def _decode_low_bits(raw: NDArray[np.uint8], type_name: str) -> NDArray[np.float32]:
    """Decodes Q1_0 and Q2_0, which the gguf package lacks. A block is a float16 scale and 128 bits, lowest first."""
    blocks = raw.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").view(np.int8)
    levels = 2 * bits - 1 if type_name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
    values: NDArray[Any] = levels * blocks[:, :2].copy().view("<f2").astype(np.float32)
    return values.reshape(len(raw), -1)
