"""How ggml rounds the inputs of each step on the CPU."""

from logitproof.engines.base import Precision
from logitproof.formats.tensor_types import block_size
from logitproof.graph.taps import role_of
from logitproof.model.model import Model

_FLOAT_PRECISION: dict[str, Precision] = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def product_precision(type_name: str) -> Precision:
    """Activations are rounded to a type that suits the weights."""
    return _FLOAT_PRECISION.get(type_name) or ("int8_block256" if block_size(type_name) == 256 else "int8_block32")


def ggml_precision(model: Model, tap: str, cache_type: str) -> Precision:
    role, spec = role_of(tap), model.spec
    if role in ("scores", "context"):
        return _FLOAT_PRECISION[cache_type]
    if role == "act" and spec.activation == "gelu_tanh":
        # It looks GELU up in a table of all float16 numbers.
        return "float16"
    if role not in spec.products:
        return "float32"
    return product_precision(model.weights.lazy[f"{tap}.0" if spec.is_expert_role(role) else tap].stored.type)
