"""Describes how an engine rounds the inputs of each step, and what it keeps in its KV cache."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from logitproof.formats.tensor_types import block_size
from logitproof.formats.traces import CacheType
from logitproof.graph.compression import Select
from logitproof.graph.operators import Activate, Attend, Cache, Product, Scores
from logitproof.model.model import NativeModel

Precision = Literal["float32", "float16", "bfloat16", "int8_block32", "int8_block256"]
"""How a step rounds its inputs, finest first. Each has a profile in `conf/tolerance/`."""

CACHE_LEVELS = {"q8_0": 127, "q5_0": 16, "q5_1": 16, "q4_0": 8, "q4_1": 8, "iq4_nl": 8}
"""The rounding steps between zero and the largest of a block's 32 values."""
_FLOATS: dict[str, Precision] = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def coarsest(precisions: Iterable[Precision]) -> Precision:
    return max(precisions, key=get_args(Precision).index)


def finest(precisions: Iterable[Precision]) -> Precision:
    return min(precisions, key=get_args(Precision).index)


def product_precision(type_name: str) -> Precision:
    """Returns the precision to which ggml rounds the activations for weights of this type."""
    return _FLOATS.get(type_name.lower()) or ("int8_block256" if block_size(type_name) == 256 else "int8_block32")


@dataclass(frozen=True, kw_only=True)
class Rounding:
    everywhere: Precision = "float32"
    products: Precision = "float32"
    like_ggml: bool = False
    cache_type: CacheType = "f32"
    flash_attention: bool = False

    @property
    def has_quantized_cache(self) -> bool:
        return self.cache_type in CACHE_LEVELS

    @property
    def has_narrow_attention(self) -> bool:
        return self.flash_attention or self.cache_type != "f32"

    def of(self, model: NativeModel, tap: str) -> Precision:
        return coarsest([self.everywhere, self._own(model, tap)])

    def _own(self, model: NativeModel, tap: str) -> Precision:
        match (step := model.graph[tap]).op:
            case Cache():
                return _FLOATS.get(self.cache_type, "float32")
            case Scores() if self.has_quantized_cache:
                # The queries are rounded to suit the keys.
                return "int8_block32"
            case Attend() | Select():
                return coarsest(
                    [_FLOATS.get(self.cache_type, "float16"), "float16" if self.flash_attention else "float32"]
                )
            case Activate(function="gelu_tanh") if self.like_ggml:
                # ggml looks GELU up in a table of all float16 numbers.
                return "float16"
            case Product() if self.like_ggml:
                return coarsest([self.products, product_precision(model.weights.lazy[step.weights[0]].stored.type)])
        return "float32"
