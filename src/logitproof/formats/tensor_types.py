"""ggml's tensor types and llama.cpp's file types, with those that the gguf package does not list."""

from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES, LlamaFileType


@dataclass(frozen=True)
class TensorType:
    name: str
    number: int
    block: int
    """So many weights share a scale."""
    block_bytes: int


@dataclass(frozen=True)
class Interleaving:
    """Describes a type that llama.cpp has dropped: an ordinary one, with rows interleaved for ARM kernels."""

    plain_type: str
    rows: int
    run_bytes: int
    """So many bytes of one row are stored before the next row has its turn."""


RETIRED_TYPES = {
    "Q4_0_4_4": Interleaving("Q4_0", 4, 4),
    "Q4_0_4_8": Interleaving("Q4_0", 4, 8),
    "Q4_0_8_8": Interleaving("Q4_0", 8, 8),
    "IQ4_NL_4_4": Interleaving("IQ4_NL", 4, 4),
    "IQ4_NL_4_8": Interleaving("IQ4_NL", 4, 8),
    "IQ4_NL_8_8": Interleaving("IQ4_NL", 8, 8),
}
TYPES_BEFORE_GGUF = {4: "Q4_2", 5: "Q4_3"}

_ALL = [
    *(TensorType(kind.name, int(kind), *sizes) for kind, sizes in GGML_QUANT_SIZES.items()),
    *(TensorType(name, number, 32, 18) for name, number in zip(RETIRED_TYPES, (31, 32, 33, 36, 37, 38), strict=True)),
    TensorType("Q2_0", 42, 64, 18),
]
TYPE_BY_NAME = {kind.name: kind for kind in _ALL}
TYPE_BY_NUMBER = {kind.number: kind for kind in _ALL}

FILE_TYPES = {kind.name.split("_", 1)[1]: int(kind) for kind in LlamaFileType if "_" in kind.name} | {"Q2_0": 41}
"""The pinned llama.cpp can write these values of `general.file_type`, here by the names that people use."""
FILE_TYPE_NAMES = {number: name for name, number in FILE_TYPES.items()} | {
    33: "Q4_0_4_4",
    34: "Q4_0_4_8",
    35: "Q4_0_8_8",
}


def block_size(type_name: str) -> int:
    return TYPE_BY_NAME[type_name].block


def is_quantized(type_name: str) -> bool:
    return block_size(type_name) > 1
