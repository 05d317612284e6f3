"""Steering vectors: GLP version 1, and llama.cpp's plain control vectors."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from logitproof.errors import InputError
from logitproof.formats.gguf_reader import ARCHITECTURE, read_gguf
from logitproof.formats.gguf_writer import PendingTensor, Plain, typed, write_gguf
from logitproof.formats.stored import Array
from logitproof.formats.validation import validated

RESIDUAL, FFN_WRITER, ATTENTION_WRITER = "residual_stream_post_layer", "ffn_out_pre_residual", "attn_out_pre_residual"
HOOKS = (RESIDUAL, FFN_WRITER, ATTENTION_WRITER)
Mode = Literal["add", "project"]


@dataclass(frozen=True)
class Vector:
    directions: Mapping[int, Array]
    """Each direction is keyed by the block at which it acts."""
    mode: Mode = "add"
    hook: str = RESIDUAL
    alpha: float = 1.0
    derived_at: str | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """These are the file's other keys."""

    @property
    def width(self) -> int:
        return len(next(iter(self.directions.values())))

    @property
    def content_sha256(self) -> str:
        tensors = (np.asarray(self.directions[layer], "<f4").tobytes() for layer in sorted(self.directions))
        return hashlib.sha256(b"".join(tensors)).hexdigest()


class _Glp(BaseModel):
    model_config = ConfigDict(strict=True, alias_generator=lambda name: f"glp.{name}")

    spec_version: Literal[1]
    mode: Mode
    hook_point: Literal["residual_stream_post_layer", "ffn_out_pre_residual", "attn_out_pre_residual"]
    derived_at: str | None = None
    alpha_default: FiniteFloat = 1.0
    rank: Literal[1] = 1
    layer_ids_zero_based: str | None = Field(None, pattern=r"^ *\d{1,9} *(, *\d{1,9} *)*$")
    content_sha256: str | None = None


def write_vector(path: Path, vector: Vector) -> None:
    layers = sorted(vector.directions)
    keys: dict[str, Plain] = {
        ARCHITECTURE: "controlvector",
        "controlvector.layer_count": len(layers),
        "glp.spec_version": 1,
        "glp.mode": vector.mode,
        "glp.hook_point": vector.hook,
        "glp.derived_at": vector.derived_at or vector.hook,
        "glp.alpha_default": float(vector.alpha),
        "glp.rank": 1,
        "glp.orthonormal": True,
        "glp.layer_ids_zero_based": ",".join(map(str, layers)),
        "glp.content_sha256": vector.content_sha256,
        **vector.metadata,
    }
    values = {layer: np.asarray(vector.directions[layer], np.float32) for layer in layers}
    tensors = [PendingTensor(f"direction.{layer}", "F32", each.shape, each.copy) for layer, each in values.items()]
    write_gguf(path, {key: typed(value) for key, value in keys.items()}, tensors)


def read_vector(path: Path) -> Vector:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    file, directions = read_gguf(path), {}
    for name, tensor in file.tensors.items():
        if not (found := re.fullmatch(r"direction\.(0|[1-9][0-9]{0,8})", name)):
            raise InputError(f"{path}: not a steering vector: it has the tensor {name!r}")
        if found[1] == "0":
            raise InputError(f"{path}: direction.0 is illegal; a vector acts at block 1 or later")
        if tensor.type != "F32" or len(tensor.shape) != 1:
            raise InputError(f"{path}: {name} must be one row of F32")
        directions[int(found[1])] = values = tensor.rows()[0]
        if not np.isfinite(values).all():
            raise InputError(f"{path}: {name} holds values that are not finite")
    if len({len(each) for each in directions.values()}) != 1:
        raise InputError(f"{path}: a steering vector needs at least one direction, and all of one width")
    metadata = file.metadata
    if not any(key.startswith("glp.") for key in metadata):
        return Vector(directions, metadata=metadata)
    if (version := metadata.get("glp.spec_version")) in (2, 3, 4):
        raise InputError(f"{path}: GLP version {version} is not supported; only version 1 is")
    glp = validated(_Glp, metadata, path)
    vector = Vector(directions, glp.mode, glp.hook_point, glp.alpha_default, glp.derived_at, metadata)
    if glp.layer_ids_zero_based and sorted(map(int, glp.layer_ids_zero_based.split(","))) != sorted(directions):
        raise InputError(
            f"{path}: it lists layers {glp.layer_ids_zero_based}, but has tensors for {sorted(directions)}"
        )
    if glp.content_sha256 is not None and glp.content_sha256.lower() != vector.content_sha256:
        raise InputError(f"{path}: its tensors do not have the hash that glp.content_sha256 states")
    return vector
