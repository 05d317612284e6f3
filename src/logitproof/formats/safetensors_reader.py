"""Finds the tensors of a checkpoint folder without reading them."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, RootModel, StrictInt
from safetensors import SafetensorError, safe_open

from logitproof.errors import InputError
from logitproof.formats.adapter_config import adapter_weights, base_folder, is_adapter
from logitproof.formats.adapter_tensors import Merge, adapted_config
from logitproof.formats.files import read_json_object
from logitproof.formats.mlx_layout import in_published_layout
from logitproof.formats.packers import with_scales_applied
from logitproof.formats.remote import open_header, remote_file, size_of
from logitproof.formats.stored import StoredTensor
from logitproof.formats.validation import validated

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_MOST_HEADER_BYTES = 10**8


class _Entry(BaseModel):
    dtype: str
    shape: list[StrictInt]
    data_offsets: tuple[StrictInt, StrictInt]


def read_checkpoint_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Returns the tensors as transformers would save them, whichever program packed or rearranged them.

    An adapter's folder gives those of its base, with the adapter merged.
    """
    if is_adapter(folder):
        return read_merge(folder).tensors()
    tensors: dict[str, StoredTensor] = {}
    for shard in (shards := weight_files(folder)):
        for tensor in read_safetensors(shard):
            if tensor.name in tensors:
                raise InputError(f"{shard}: tensor {tensor.name!r} is also in {tensors[tensor.name].path.name}")
            tensors[tensor.name] = tensor
    config = read_json_object(folder / "config.json")
    tensors = with_scales_applied(tensors, quantization_config(config))
    is_mlx = "quantization" in config or any(_is_saved_by_mlx(shard) for shard in shards[:1])
    return in_published_layout(tensors, config) if is_mlx else tensors


def read_merge(adapter: Path) -> Merge:
    base, own = base_folder(adapter), read_safetensors(adapter_weights(adapter))
    return Merge(adapter, own, read_checkpoint_tensors(base), read_json_object(base / "config.json"))


def config_changes(folder: Path) -> dict[str, Any]:
    """Returns the values that an adapter gives to some keys of its base's config. A checkpoint has none."""
    if not is_adapter(folder):
        return {}
    base_config = read_json_object(base_folder(folder) / "config.json")
    return adapted_config(folder, read_safetensors(adapter_weights(folder)), base_config)


def quantization_config(config: dict[str, Any]) -> Any:
    """Returns the config's quantization settings, which a multimodal checkpoint may keep with its text model."""
    text = config.get("text_config")
    # mlx-lm goes by its own key, even beside the one that its source had.
    keys = ("quantization", "quantization_config", "compression_config")
    found = (each.get(key) for each in (config, text) if isinstance(each, dict) for key in keys)
    return next((each for each in found if each and isinstance(each, dict)), None)


def weight_files(folder: Path) -> list[Path]:
    if is_adapter(folder):
        return [adapter_weights(folder), *weight_files(base_folder(folder))]
    # The single file wins over an index, as in transformers.
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    index = folder / INDEX_FILE
    if not index.is_file():
        raise InputError(f"{folder}: no {SINGLE_FILE} or {INDEX_FILE}; pickled weights are never loaded")
    names = indexed_shards(folder)
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise InputError(f"{index}: shard {name!r} is not in the folder")
    return [folder / name for name in names]


def indexed_shards(folder: Path) -> list[str]:
    """Returns the names of the files in which the index places the tensors."""
    weight_map = read_json_object(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f"{folder / INDEX_FILE}: no weight_map")
    return sorted({str(name) for name in weight_map.values()})


def read_safetensors(path: Path) -> list[StoredTensor]:
    # The library validates the layout, but gives no offsets and no bfloat16 to NumPy.
    try:
        if remote_file(path):
            _require_sound_header(path)
        else:
            with safe_open(path, framework="numpy"):
                pass
    except (SafetensorError, ValueError) as error:
        raise InputError(f"{path}: not a whole safetensors file: {error}") from error
    header, data_start = _header(path)
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        tensors.append(StoredTensor(name, entry["dtype"], tuple(entry["shape"]), path, data_start + begin, end - begin))
    return tensors


def _require_sound_header(path: Path) -> None:
    """Validates the header of a file on a server, which the library cannot open."""
    with open_header(path) as file:
        if int.from_bytes(file.read(8), "little") > min(_MOST_HEADER_BYTES, size_of(path) - 8):
            raise ValueError("its header is too large")
    header, data_start = _header(path)
    entries = validated(RootModel[dict[str, Any]], header, path).root
    validated(RootModel[dict[str, str] | None], entries.pop("__metadata__", None), path)
    tensors = validated(RootModel[dict[str, _Entry]], entries, path).root.values()
    if data_start + max((each.data_offsets[1] for each in tensors), default=0) != size_of(path):
        raise ValueError("its tensors do not end where the file does")


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """Returns a valid file's header, and where its data starts."""
    with open_header(path) as file:
        return json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()


def _is_saved_by_mlx(path: Path) -> bool:
    return (_header(path)[0].get("__metadata__") or {}).get("format") == "mlx"
