"""How ggml rounds the inputs of each step on the CPU."""

from logitproof.engines.base import Precision
from logitproof.formats.tensor_types import block_size
from logitproof.graph.operators import Activate, Attend, Product
from logitproof.model.model import NativeModel

_FLOAT_PRECISION: dict[str, Precision] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def product_precision(type_name: str) -> Precision:
    """Activations are rounded to a type that suits the weights."""
    return _FLOAT_PRECISION.get(type_name) or ("int8_block256" if block_size(type_name) == 256 else "int8_block32")


def ggml_precision(model: NativeModel, tap: str, cache_type: str) -> Precision:
    match (step := model.graph[tap]).op:
        case Attend():
            return _FLOAT_PRECISION[cache_type]
        case Activate(function="gelu_tanh"):
            # It looks GELU up in a table of all float16 numbers.
            return "float16"
        case Product():
            return product_precision(model.weights.lazy[step.weights[0]].stored.type)
    return "float32"
