"""The FP8 and MXFP4 weights of a checkpoint, each joined with its scales and read as float32."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np

from logitproof.errors import InputError
from logitproof.formats.stored import ALL_ROWS, Array, Rows, StoredTensor

# The exponent bits and mantissa bits of each 8-bit float.
_FP8 = {"F8_E4M3": (4, 3), "F8_E5M2": (5, 2)}
_FP4_VALUES = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
_MXFP4_BLOCK = 32
# Publishers' names for a weight and for its scales: what each ends with, and what the joined weight then ends with.
_NAMES = (
    ("", "_scale_inv", ""),
    ("", "_scale", ""),
    (".weight", ".scale", ".weight"),
    ("_packed", "_scale", ""),
    ("_blocks", "_scales", ""),
)
# These scale activations or the KV cache in an FP8 engine, and play no part in float32.
_OF_ACTIVATIONS = ("input_scale", "activation_scale", ".k_scale", ".v_scale", ".kv_scale")


@dataclass(frozen=True, kw_only=True)
class ScaledTensor(StoredTensor):
    """Applies the scales as rows are read. Its type is F32, and `nbytes` counts the decoded values."""

    levels: StoredTensor
    """This is the whole weight, with one row of bytes for each row of values."""
    scales: StoredTensor
    tile: tuple[int, int]
    """So many rows and columns share a scale."""
    first_row: int = 0

    def raw(self, rows: Rows = ALL_ROWS) -> Array:
        chosen = np.arange(self.first_row, self.first_row + self.row_count)[rows]
        packed = self.levels.raw(chosen)
        if self.converted_from == "MXFP4":
            values = _FP4_VALUES[np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(chosen), -1)]
        else:
            values = _fp8_values(self.levels.type)[packed]
        # Each matrix of a stack of experts starts its own tiles.
        height = self.levels.shape[-2]
        matrix, row = np.divmod(chosen, height)
        scales = self._scales(matrix * -(-height // self.tile[0]) + row // self.tile[0])
        with np.errstate(all="ignore"):
            values *= scales[:, np.arange(values.shape[1]) // self.tile[1]]
        return values.view(np.uint8)

    def part(self, first: int, count: int) -> Self:
        return replace(super().part(first, count), first_row=self.first_row + first)

    def _scales(self, rows: Array) -> Array:
        if self.scales.type not in ("U8", "F8_E8M0"):
            return self.scales.rows(rows)
        exponents = self.scales.raw(rows).astype(np.int32)
        return np.where(exponents == 255, np.nan, np.ldexp(1.0, exponents - 127)).astype(np.float32)


def is_packed_by_row(tensor: StoredTensor) -> bool:
    """Says whether these are gpt-oss's packed experts, which are stored as the transpose of what it computes with."""
    return isinstance(tensor, ScaledTensor) and tensor.levels.name.endswith("_blocks")


def with_scales_applied(tensors: Mapping[str, StoredTensor], quantization: Any) -> dict[str, StoredTensor]:
    """Joins each FP8 or MXFP4 weight with its scales. Weights of other schemes stay as they are stored."""
    joined = dict(tensors)
    for name, levels in tensors.items():
        for ending, scale_ending, joined_ending in _NAMES:
            stem = name.removesuffix(ending)
            scales = tensors.get(stem + scale_ending) if name.endswith(ending) else None
            if scales and (tensor := _joined(stem + joined_ending, levels, scales, quantization)):
                del joined[name], joined[scales.name]
                joined[tensor.name] = tensor
                break
    if len(joined) == len(tensors):
        return joined
    return {name: tensor for name, tensor in joined.items() if not name.endswith(_OF_ACTIVATIONS)}


def _joined(name: str, levels: StoredTensor, scales: StoredTensor, quantization: Any) -> ScaledTensor | None:
    is_mxfp4 = levels.type in ("U8", "I8") and scales.type in ("U8", "F8_E8M0")
    if not (is_mxfp4 or levels.type in _FP8) or len(levels.shape) < 2 or not levels.nbytes:
        return None
    if levels.name.endswith("_blocks"):
        levels = replace(levels, shape=(*levels.shape[:-2], math.prod(levels.shape[-2:])))
    *stack, height, width = shape = (*levels.shape[:-1], levels.shape[-1] * (2 if is_mxfp4 else 1))
    # An FP8 weight has a scale for each block that the config names, for each row, or for the whole matrix.
    tiles = [(1, _MXFP4_BLOCK)] if is_mxfp4 else [*_named_tiles(quantization), (1, width), (height, width)]
    for tile in tiles:
        grid = (*stack, -(-height // tile[0]), -(-width // tile[1]))
        if [size for size in grid if size != 1] == [size for size in scales.shape if size != 1]:
            kind, nbytes = "MXFP4" if is_mxfp4 else levels.type, 4 * math.prod(shape)
            place = (name, "F32", shape, levels.path, levels.offset, nbytes, kind)
            return ScaledTensor(*place, levels=levels, scales=replace(scales, shape=grid), tile=tile)
    raise InputError(
        f"{scales.path}: the scales {scales.name!r} have the shape {scales.shape}, which does not fit a weight of "
        f"shape {shape} with the block size in config.json's quantization_config"
    )


def _named_tiles(quantization: Any) -> list[tuple[int, int]]:
    """Finds the block sizes that a `quantization_config` names, which compressed-tensors does several levels down."""
    tiles = []
    for key, value in quantization.items() if isinstance(quantization, dict) else ():
        match key, value:
            case ("weight_block_size" | "block_structure", [int(rows), int(columns)]) if min(rows, columns) > 0:
                tiles.append((rows, columns))
            case "group_size", int(columns) if columns > 0:
                tiles.append((1, columns))
            case _:
                tiles += _named_tiles(value)
    return tiles


@cache
def _fp8_values(type_name: str) -> Array:
    """Returns the value that each of the 256 bytes stands for."""
    exponent_bits, mantissa_bits = _FP8[type_name]
    exponent, mantissa = np.divmod(np.arange(128), 2**mantissa_bits)
    fraction = mantissa / 2**mantissa_bits + (exponent > 0)
    sizes = np.ldexp(fraction, np.maximum(exponent, 1) - (2 ** (exponent_bits - 1) - 1))
    # E4M3 gives up only its last code to NaN. E5M2 ends as float16 does.
    last = [np.nan] if type_name == "F8_E4M3" else [np.inf, np.nan, np.nan, np.nan]
    sizes[-len(last) :] = last
    return np.concatenate([sizes, -sizes]).astype(np.float32)
