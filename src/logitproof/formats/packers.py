"""Recognizes each packer's tensors in a checkpoint, and joins them into the weights that they stand for."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from logitproof.errors import InputError, UnsupportedError
from logitproof.formats.fields import FP8, Field
from logitproof.formats.scaled_tensors import Packing, ScaledTensor
from logitproof.formats.stored import FLOAT_TYPES, StoredTensor

# Publishers' names for a weight and for its scales: what each ends with, and what the joined weight then ends with.
_NAMES = (
    ("", "_scale_inv", ""),
    ("", "_scale", ""),
    (".weight", ".scale", ".weight"),
    (".weight", ".scales", ".weight"),
    (".qweight", ".scales", ".weight"),
    ("_packed", "_scale", ""),
    ("_blocks", "_scales", ""),
)
# These scale activations or the KV cache in an engine that rounds them, and play no part in float32.
_OF_ACTIVATIONS = re.compile(r"(input(_global)?|activation|\.(output|q|k|v|kv))_(scale|zero_point)$")
# Each of MLX's modes has a meaning for its codes and for its scales, and usual bits and group size.
_MLX_MODES = {
    "affine": (None, None, 4, 64),
    "mxfp4": ("F4_E2M1", "F8_E8M0", 4, 32),
    "mxfp8": ("F8_E4M3", "F8_E8M0", 8, 32),
    "nvfp4": ("F4_E2M1", "F8_E4M3", 4, 16),
}
_MICRO_TYPES = {(codes, scales): mode.upper() for mode, (codes, scales, _, _) in _MLX_MODES.items() if codes}
_MLX_BITS = (2, 3, 4, 5, 6, 8)
_COMPRESSED_FORMATS = r"((nvfp4-|mxfp4-)?pack|int|float|naive|mxfp8)-quantized|mixed-precision|dense|None"
_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)
_READ = "FP8, MXFP4, NVFP4, MLX, compressed-tensors, GPTQ and AWQ's GEMM version"


@dataclass(frozen=True)
class _Module:
    """Holds one weight's codes and scales, and finds its other tensors by how their names end."""

    name: str
    codes: StoredTensor
    scales: StoredTensor
    tensors: Mapping[str, StoredTensor]
    settings: Mapping[str, Any]

    def beside(self, ending: str) -> StoredTensor | None:
        return self.tensors.get(self.name.removesuffix("weight") + ending)


def with_scales_applied(tensors: Mapping[str, StoredTensor], quantization: Any) -> dict[str, StoredTensor]:
    """Joins each packed weight with its scales. It refuses a weight that is packed in a way that is not known."""
    settings, joined = quantization if isinstance(quantization, dict) else {}, dict(tensors)
    for module in _modules(tensors, settings):
        if packing := _packing(module):
            for each in packing.tensors:
                joined.pop(each.name, None)
            joined.pop(f"{module.name}_shape", None)
            joined[module.name] = _tensor(module.name, packing)
    if len(joined) < len(tensors):
        joined = {name: tensor for name, tensor in joined.items() if not _OF_ACTIVATIONS.search(name)}
    if odd := next((each for each in joined.values() if _is_undecoded(each, declared=bool(settings))), None):
        raise _unknown(odd, f"the method {settings.get('quant_method')!r}" if "quant_method" in settings else "a way")
    return joined


def rounds_activations(quantization: Any) -> bool:
    """Says whether the settings have an engine round the inputs of products, or its KV cache."""
    keys = ("input_activations", "activation_scheme", "kv_cache_scheme")
    return any(_settings_named(quantization or {}, *keys))


def _modules(tensors: Mapping[str, StoredTensor], settings: Mapping[str, Any]) -> Iterator[_Module]:
    for name, codes in tensors.items():
        if codes.type in FLOAT_TYPES or len(codes.shape) < 2 or not codes.nbytes:
            continue
        for ending, scale_ending, joined_ending in _NAMES:
            stem = name.removesuffix(ending)
            if name.endswith(ending) and (scales := tensors.get(stem + scale_ending)):
                yield _Module(stem + joined_ending, codes, scales, tensors, settings)
                break


def _packing(module: _Module) -> Packing | None:
    """Returns the first reading of the module's tensors that their shapes fit, or None if they have no known form."""
    readers: dict[str, Callable[[_Module], Iterator[Packing]]] = {"U32": _mlx, "I32": _compressed_words}
    read = _gptq_or_awq if module.codes.name.endswith(".qweight") else readers.get(module.codes.type, _bytes)
    if module.settings.get("quant_method") == "compressed-tensors":
        for name in map(str, _settings_named(module.settings, "format")):
            if not re.fullmatch(_COMPRESSED_FORMATS, name):
                raise _unknown(module.codes, f"compressed-tensors' format {name!r}")
    # ModelOpt's AWQ multiplies each input by a scale of its own.
    if not (readings := [replace(each, column_scales=module.beside("pre_quant_scale")) for each in read(module)]):
        return None
    # These rotate or thin out the matrices, so that the stored ones are not the model's.
    for key in ("transform_config", "sparsity_config", "rotation", "adapter"):
        if (value := module.settings.get(key)) and not (isinstance(value, dict) and value.get("format") == "dense"):
            raise _unknown(module.codes, f"a way that needs its {key}")
    if fitting := next(filter(_fits, readings), None):
        return fitting
    shapes = ", ".join(f"{each.name!r} {each.shape}" for each in readings[0].tensors)
    raise InputError(
        f"{module.scales.path}: the packing of {module.name!r} does not fit the bits and the group size that "
        f"config.json gives. Its tensors are {shapes}"
    )


def _fits(packing: Packing) -> bool:
    (codes, *per_tile), whole = packing.fields, packing.global_scale
    by_column = [each for each in (packing.groups, packing.column_scales) if each]
    return (
        all(each.stored.nbytes and (each.meaning or each.stored.type in FLOAT_TYPES) for each in packing.fields)
        and codes.fits(packing.shape)
        and all(each.fits(packing.grid) for each in per_tile)
        and all(each.shape == packing.shape[-1:] and each.type in (*FLOAT_TYPES, "I32", "I64") for each in by_column)
        and (not whole or (whole.type in FLOAT_TYPES and math.prod(whole.shape) == math.prod(packing.shape[:-2])))
    )


def _mlx(module: _Module) -> Iterator[Packing]:
    """Reads MLX's modes. As in mlx-lm, a module that the config does not name may have other bits than the usual."""
    own, biases = module.settings.get(module.name.removesuffix(".weight")), module.beside("biases")
    settings = own if isinstance(own, dict) else module.settings
    if (stated := str(settings.get("mode", "affine"))) not in _MLX_MODES:
        raise _unknown(module.codes, f"MLX's mode {stated!r}")
    usual_bits, usual_group = _MLX_MODES[stated][2:]
    forms = [(stated, settings.get("bits") or usual_bits, settings.get("group_size") or usual_group)]
    if settings is not own:
        forms += [("affine", bits, forms[0][2]) for bits in _MLX_BITS]
        forms += [(mode, *each[2:]) for mode, each in _MLX_MODES.items()]
    for mode, bits, group in forms if module.settings else ():
        codes, scales, *_ = _MLX_MODES[mode]
        has_its_parts = bool(biases) if mode == "affine" else not biases and module.scales.type == "U8"
        if has_its_parts and _is_count(bits) and bits in _MLX_BITS and _is_count(group):
            yield Packing(
                shape=(*module.codes.shape[:-1], module.codes.shape[-1] * 32 // bits // group * group),
                codes=Field(module.codes, codes or f"UINT{bits}"),
                scales=Field(module.scales, scales),
                biases=Field(biases) if biases else None,
                tile=(1, group),
                global_scale=module.beside("global_scale"),
                global_role="largest",
            )


def _gptq_or_awq(module: _Module) -> Iterator[Packing]:
    settings, zeros = module.settings, module.beside("qzeros")
    method = str(settings.get("quant_method", "")).lower()
    named = settings.get("checkpoint_format") or settings.get("format") or settings.get("version")
    layout = str(named or ("gemm" if method == "awq" else "gptq")).lower()
    if settings.get("is_marlin_format"):
        layout = "marlin"
    if method not in ("gptq", "awq") or not zeros:
        return
    if layout not in (("gemm",) if method == "awq" else ("gptq", "gptq_v2")):
        raise _unknown(module.codes, f"{method.upper()}'s layout {layout!r}")
    if {(each.type, len(each.shape)) for each in (module.codes, zeros)} != {("I32", 2)} or not module.scales.nbytes:
        raise _unknown(module.codes, f"{method.upper()} with other words than int32")
    # A module may have other bits and groups than the config's usual ones, and its shapes tell them.
    groups, height = zeros.shape[0], math.prod(module.scales.shape[-1:])
    if (bits := zeros.shape[1] * 32 // height) not in ((4,) if method == "awq" else (2, 3, 4, 8)) or not groups:
        raise _unknown(module.codes, f"{method.upper()} with {bits} bits")
    if (stated := list(_settings_named(settings, "bits"))) and bits not in stated:
        raise InputError(f"{module.codes.path}: {module.name!r} has {bits} bits, and config.json says {stated[0]!r}")
    width = module.codes.shape[0] if method == "awq" else module.codes.shape[0] * 32 // bits
    across = Field(zeros, f"UINT{bits}", transposed=True, across_rows=True, less_one=layout == "gptq")
    across = replace(across, places=_AWQ_PLACES) if method == "awq" else across
    sizes = [size for size in _settings_named(settings, "group_size") if _is_count(size)]
    for size in (*sizes, width):
        yield Packing(
            shape=(height, width),
            codes=replace(across, stored=module.codes, across_rows=method == "awq", less_one=False),
            scales=Field(module.scales, transposed=True),
            zeros=across,
            groups=module.beside("g_idx"),
            tile=(1, size),
        )


def _compressed_words(module: _Module) -> Iterator[Packing]:
    """Reads compressed-tensors' `pack-quantized`."""
    stated, zeros = module.beside("weight_shape"), module.beside("weight_zero_point")
    if not stated or stated.type not in ("I32", "I64") or stated.shape != (len(module.codes.shape),):
        return
    shape = tuple(int(size) for size in stated.rows()[0])
    for bits in _settings_named(module.settings, "num_bits") if min(shape) > 0 else ():
        if _is_count(bits, 8):
            # Older releases left the zeros unpacked.
            is_packed = zeros is not None and zeros.type == "I32"
            field = Field(zeros, f"INT{bits}", across_rows=True) if zeros and is_packed else _plain_field(zeros)
            yield from _tiled(module, shape, Field(module.codes, f"INT{bits}"), field)


def _bytes(module: _Module) -> Iterator[Packing]:
    """Reads the forms with one code in a byte, or two: FP8, INT8, MXFP4 and NVFP4."""
    codes, zeros = module.codes, module.beside("weight_zero_point")
    if codes.name.endswith("_blocks"):
        codes = replace(codes, shape=(*codes.shape[:-2], math.prod(codes.shape[-2:])))
    scales = Field(module.scales, _byte_meaning(module.scales))
    if codes.type in ("U8", "I8") and scales.meaning in ("F8_E8M0", "F8_E4M3") and len(codes.shape) > 1:
        divisor, factor = module.beside("weight_global_scale"), module.beside("weight_scale_2")
        if not zeros and (scales.meaning == "F8_E8M0" or divisor or factor):
            yield Packing(
                shape=(*codes.shape[:-1], 2 * codes.shape[-1]),
                codes=Field(codes, "F4_E2M1"),
                scales=scales,
                tile=(1, 32 if scales.meaning == "F8_E8M0" else 16),
                global_scale=divisor or factor,
                global_role="divisor" if divisor else "factor",
            )
    elif codes.type in FP8 or (codes.type == "I8" and module.settings.get("quant_method") == "compressed-tensors"):
        # compressed-tensors may give a whole byte to a code of fewer bits.
        bits = max((each for each in _settings_named(module.settings, "num_bits") if _is_count(each, 8)), default=8)
        yield from _tiled(
            module, codes.shape, Field(codes, f"I{bits}" if codes.type == "I8" else codes.type), _plain_field(zeros)
        )


def _tiled(module: _Module, shape: tuple[int, ...], codes: Field, zeros: Field | None) -> Iterator[Packing]:
    """Tries a scale for each block or group that the config names, for each row, and for the whole matrix."""
    blocks = _settings_named(module.settings, "weight_block_size", "block_structure")
    named = [*blocks, *([1, size] for size in _settings_named(module.settings, "group_size"))]
    scales, groups = Field(module.scales, _byte_meaning(module.scales)), module.beside("weight_g_idx")
    for tile in (*named, [1, shape[-1]], list(shape[-2:])):
        if isinstance(tile, list) and len(tile) == 2 and all(map(_is_count, tile)):
            yield Packing(shape=shape, codes=codes, scales=scales, zeros=zeros, groups=groups, tile=(tile[0], tile[1]))


def _plain_field(tensor: StoredTensor | None) -> Field | None:
    return Field(tensor, _byte_meaning(tensor)) if tensor else None


def _byte_meaning(tensor: StoredTensor) -> str | None:
    """Names what a tensor's bytes stand for, or returns None for wider numbers. A plain byte is a power of two."""
    return "F8_E8M0" if tensor.type == "U8" else tensor.type if tensor.type in (*FP8, "F8_E8M0", "I8") else None


def _settings_named(settings: Mapping[str, Any], *keys: str) -> Iterator[Any]:
    """Yields the values of these keys at any depth, since a config may have settings for each group of modules."""
    for key, value in settings.items():
        if key in keys:
            yield value
        elif isinstance(value, dict) and not key.endswith(("_activations", "kv_cache_scheme")):
            yield from _settings_named(value, *keys)


def _is_count(value: Any, most: float = math.inf) -> bool:
    return type(value) is int and 0 < value <= most


def _tensor(name: str, packing: Packing) -> ScaledTensor:
    codes = packing.codes
    kind = str(codes.meaning) if codes.meaning in FP8 else f"INT{codes.bits}"
    # FP8 with a power of two for each block of rows is not MXFP8.
    if packing.tile[0] == 1:
        kind = _MICRO_TYPES.get((str(codes.meaning), packing.scales.meaning), kind)
    place = (name, "F32", packing.shape, codes.stored.path, codes.stored.offset, 4 * math.prod(packing.shape), kind)
    return ScaledTensor(*place, packing=packing, by_row=codes.stored.name.endswith("_blocks"))


def _is_undecoded(tensor: StoredTensor, *, declared: bool) -> bool:
    """Tells a packed weight from a mask or a table of whole numbers."""
    if tensor.type in (*FLOAT_TYPES, "I64", "BOOL") or len(tensor.shape) < 2:
        return "svdquant" in tensor.name
    is_weight = bool(re.search(r"(weight|_packed|_blocks)$", tensor.name))
    return is_weight or (declared and not tensor.name.endswith(("bias", "tid2eid")))


def _unknown(tensor: StoredTensor, way: str) -> UnsupportedError:
    return UnsupportedError(
        f"{tensor.path.parent}: tensor {tensor.name!r} of type {tensor.type} is quantized by {way}, "
        f"in a layout that cannot be read; those that can are {_READ}"
    )
