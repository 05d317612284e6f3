"""The types that each tensor of a GGUF may get, and the bytes that it then takes."""

import math
import re
from collections.abc import Collection

from logitproof.engines.llamacpp.quantizer import NEED_IMPORTANCE
from logitproof.formats.gguf_reader import DEFAULT_ALIGNMENT
from logitproof.formats.stored import StoredTensor
from logitproof.formats.tensor_types import TYPE_BY_NAME
from logitproof.verify.tolerances import weight_profile

_TYPES = (
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "Q2_K", "IQ3_XXS", "IQ3_S", "Q3_K", "IQ4_XS", "Q4_K"),
    *("IQ4_NL", "Q4_0", "Q4_1", "Q5_K", "Q5_0", "Q5_1", "Q6_K", "Q8_0", "F16"),
)
# Of the native families' matrices, llama.cpp's quantizer leaves these as they are, whatever it is told.
_NEVER_QUANTIZED = re.compile(
    r"(_norm|ffn_gate_inp|ffn_gate_tid2eid|shortconv\.conv|^position_embd|^token_types)\.weight"
    r"|per_layer_model_proj|ssm_conv1d|indexer\.[qk]_proj"
)


def bits(type_name: str) -> float:
    return 8 * TYPE_BY_NAME[type_name].block_bytes / TYPE_BY_NAME[type_name].block


def stored_bytes(tensor: StoredTensor, type_name: str) -> int:
    """Returns the tensor's size in that type, with the padding that follows it in a file."""
    size = math.prod(tensor.shape) // TYPE_BY_NAME[type_name].block * TYPE_BY_NAME[type_name].block_bytes
    return size + -size % DEFAULT_ALIGNMENT


def is_quantizable(tensor: StoredTensor) -> bool:
    return tensor.row_count > 1 and tensor.name.endswith("weight") and not _NEVER_QUANTIZED.search(tensor.name)


def type_options(tensor: StoredTensor, with_importance: Collection[str]) -> list[str]:
    """Lists the tensor's possible types, smallest first. The last is its own type, which loses nothing."""
    if not is_quantizable(tensor):
        return [tensor.type]
    smaller = [
        name
        for name in _TYPES
        if bits(name) < bits(tensor.type)
        and tensor.shape[-1] % TYPE_BY_NAME[name].block == 0
        and (name not in NEED_IMPORTANCE or tensor.name in with_importance)
    ]
    return [*smaller, tensor.type]


def worth_pricing(options: list[str], mean_bits: float) -> list[str]:
    """Drops the types that are not worth pricing.

    The smallest types take longest to make, and far below the file's mean they do not pay.
    A file of four bits or more gains little from the types whose honest error can hide a damaged row from `verify`.
    """
    options = [name for name in options if mean_bits < 4 or name == options[-1] or _is_verifiable(name)]
    least = max((bits(name) for name in options if bits(name) <= 0.7 * mean_bits), default=0)
    return [name for name in options if bits(name) >= least]


def _is_verifiable(type_name: str) -> bool:
    return weight_profile(type_name, True)[1].smallest_fault is not None
