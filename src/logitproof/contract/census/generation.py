"""Writes each architecture's checkpoint as `NAME/`, and its files as `NAME.gguf`, `NAME-Q8_0.gguf` and so on."""

import copy
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

from logitproof.contract.census.configs import census_config
from logitproof.contract.census.entries import TYPES, CensusEntry, file_of
from logitproof.contract.pairs.converter import VERSION, convert_each, source_package
from logitproof.contract.pairs.sources import write_source
from logitproof.contract.planting.checkpoints import is_encoder
from logitproof.engines.llamacpp.quantizer import Quantizer
from logitproof.engines.llamacpp.requests import Quantization
from logitproof.errors import InputError, LogitproofError
from logitproof.formats.files import read_json_object, sha256_text, to_json, write_json
from logitproof.formats.gguf_reader import read_gguf
from logitproof.publish.convert import file_type

# Attention's scores then have a spread of about 1.5, so its weights are far from uniform.
_GAIN = 1.25
_MOST_PARAMETERS = 5 * 10**7
# transformers saves these tensors under other names than the published ones, which are all that the converter knows.
_MISNAMED = {
    "hy_v4": {
        r"hc_pre\.hc_head": "hc_head",
        r"hc_pre\.(hc_\w+_layer)": r"\1.hc_pre",
        r"(mlp\..*)linear_gate": r"\1gate_proj",
    },
    "kimi_linear": {r"block_sparse_moe\.(?=(gate|up|down)_proj)": "mlp."},
}


def write_pairs(folder: Path, architectures: Sequence[str]) -> None:
    """Writes an entry and a pair for each architecture that lacks them. One that fails gets its reason instead."""
    entries = [entry for name in architectures if (entry := _new_source(folder, name))]
    sources = [folder / entry.architecture for entry in entries if not entry.not_made]
    failures = convert_each(source_package(), sources) if sources else {}
    for entry in entries:
        source = folder / entry.architecture
        if source in failures:
            entry = entry.model_copy(update={"not_made": f"The converter fails with {failures[source]}"})
        elif not entry.not_made:
            entry = entry.model_copy(update=_quantized(source))
        entry.write(folder)


def write_checkpoint(folder: Path, config: dict[str, Any]) -> None:
    network_class = getattr(transformers, config["architectures"][0])
    with torch.device("meta"):
        count = network_class(transformers.AutoConfig.for_model(**copy.deepcopy(config))).num_parameters()
    if count > _MOST_PARAMETERS:
        raise InputError(f"it still has {count:,} parameters")
    write_source(folder, config, _GAIN)
    write_json(path := folder / "config.json", _with_lost_keys(read_json_object(path), config))
    if renamings := _MISNAMED.get(config["model_type"]):
        _rename_tensors(folder / "model.safetensors", renamings)
    is_headless = network_class.__name__.endswith("Model") and not network_class.can_generate()
    if is_headless and not read_json_object(path).get("is_encoder_decoder"):
        _write_pooling(folder, "mean_tokens" if is_encoder(config["model_type"]) else "lasttoken")


def _new_source(folder: Path, architecture: str) -> CensusEntry | None:
    """Writes the checkpoint and returns its entry, or returns None if the same recipe has made its pair already."""
    source, recipe = folder / architecture, ""
    try:
        config = census_config(architecture)
        recipe = sha256_text(to_json([config, _GAIN, VERSION, transformers.__version__]))
        earlier = CensusEntry.read(folder, architecture)
        if earlier and earlier.recipe == recipe and all(file_of(source, each).is_file() for each in TYPES):
            return None
        for path in (folder / f"{architecture}.json", *(file_of(source, each) for each in TYPES)):
            path.unlink(missing_ok=True)
        shutil.rmtree(source, ignore_errors=True)
        write_checkpoint(source, config)
    # transformers raises errors of every kind for a config that it cannot build.
    except Exception as error:
        reason = f"transformers cannot build the shrunk config: {' '.join(str(error).split())}"
        return CensusEntry(architecture=architecture, recipe=recipe, not_made=reason)
    return CensusEntry(architecture=architecture, recipe=recipe)


def _quantized(source: Path) -> dict[str, str]:
    """Quantizes the source's file, and returns the entry's fields that this decides."""
    try:
        with Quantizer() as quantizer:
            for type_name in TYPES[1:]:
                quantizer.write(Quantization(file_of(source, "F32"), file_of(source, type_name), file_type(type_name)))
        return {"gguf_architecture": read_gguf(file_of(source, "F32")).architecture}
    except LogitproofError as error:
        return {"not_made": str(error)}


def _with_lost_keys(saved: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """transformers reads some older keys without saving them, and the converter needs those."""
    parts = [key for key in given if key.endswith("_config") and isinstance(saved.get(key), dict)]
    lost = {key: value for key, value in given.items() if value is not None or not key.endswith("_token_id")}
    return lost | saved | {key: _with_lost_keys(saved[key], given[key]) for key in parts}


def _rename_tensors(path: Path, renamings: dict[str, str]) -> None:
    tensors = safetensors.torch.load_file(path)
    for pattern, replacement in renamings.items():
        tensors = {re.sub(pattern, replacement, name): values for name, values in tensors.items()}
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def _write_pooling(folder: Path, mode: str) -> None:
    """Makes a model without a head an embedding model, as sentence-transformers publishes them."""
    modules = {"Transformer": "", "Pooling": "1_Pooling"}
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in modules.items()]
    write_json(folder / "modules.json", listed)
    write_json(folder / "1_Pooling" / "config.json", {f"pooling_mode_{mode}": True})
