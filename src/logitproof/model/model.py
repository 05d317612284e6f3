"""Opens a checkpoint folder or a GGUF file as one kind of Model."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from logitproof.errors import InputError, UnsupportedError
from logitproof.formats.files import read_json_object
from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile, read_gguf
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.formats.stored import StoredTensor
from logitproof.model.families import FAMILIES
from logitproof.model.family import Family
from logitproof.model.gguf_keys import ROPE_FACTORS
from logitproof.model.spec import Spec
from logitproof.model.taps import PRODUCT_INPUTS, layer_of, role_of
from logitproof.model.vocabulary import read_vocabulary
from logitproof.model.weights import Weight, Weights

CHECKPOINT_TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_SUPPORTED = "supported: " + ", ".join(family.architecture for family in FAMILIES)


@dataclass(frozen=True)
class Model:
    path: Path
    family: Family
    spec: Spec
    weights: Weights
    files: tuple[Path, ...]
    """Every file that decides what the model computes."""
    gguf: GGUFFile | None = None
    unread_keys: tuple[str, ...] = ()

    def stored_weights(self) -> dict[str, Weight]:
        """The weights that are tensors of their own, which a tied head is not."""
        tied = "logits" if self.spec.tied_head else None
        return {name: weight for name, weight in self.weights.lazy.items() if name != tied}


def open_model(path: Path) -> Model:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    return _open_checkpoint(path) if path.is_dir() else model_from_gguf(read_gguf(path))


def _open_checkpoint(folder: Path) -> Model:
    config_path = folder / "config.json"
    if not config_path.is_file():
        raise InputError(f"{folder}: not a checkpoint folder: it has no config.json")
    model_type = read_json_object(config_path).get("model_type")
    family = next((family for family in FAMILIES if model_type in family.model_types), None)
    if family is None:
        raise UnsupportedError(f"{folder}: unsupported architecture {model_type!r}; {_SUPPORTED}")
    config = family.from_config(config_path)
    tensors = read_checkpoint_tensors(folder)
    # A stored head is used even where the config ties it, as in transformers and llama.cpp's converter.
    spec = replace(config.spec, tied_head=config.spec.tied_head and family.checkpoint_name("logits") not in tensors)
    found = _match(
        spec,
        # Old checkpoints saved this buffer; transformers computes it again from the config.
        {name: tensor for name, tensor in tensors.items() if not name.endswith(".rotary_emb.inv_freq")},
        family.checkpoint_name,
        has_bias=lambda weight: role_of(weight) in config.biased_roles,
        error=lambda name, problem: InputError(f"{folder}: tensor {name!r}: {problem}"),
    )
    files = {tensor.path for tensor in tensors.values()} | {folder / name for name in CHECKPOINT_TEXT_FILES}
    weights = Weights({name: Weight(tensor) for name, tensor in found.items()})
    present = tuple(sorted(path for path in files if path.is_file()))
    return Model(folder, family, spec, weights, present, unread_keys=config.unread_keys)


def model_from_gguf(file: GGUFFile) -> Model:
    path = file.paths[0]
    architecture = file.metadata[ARCHITECTURE]
    family = next((family for family in FAMILIES if family.architecture == architecture), None)
    if family is None:
        raise file.unsupported(f"unsupported architecture {architecture!r}; {_SUPPORTED}")
    if file.metadata.get("general.type") == "adapter":
        raise file.unsupported("this is an adapter, not a model; merge it into its base first")
    if not file.tensors:
        raise file.unsupported("this file holds no weights")
    # Before the shapes, which mean something else in a variant with experts or fused tensors.
    known = {stem + suffix for _, stem in family.names.values() for suffix in (".weight", ".bias")} | {ROPE_FACTORS}
    for name in file.tensors:
        if re.sub(r"^blk\.\d+", "blk.{}", name) not in known:
            raise file.unsupported(f"tensor {name!r} is not supported in the {architecture} architecture")
    spec = family.from_gguf(file)
    read_vocabulary(file)

    def error(name: str, problem: str) -> InputError:
        if name in file.tensors:
            return file.tensor_error(name, problem)
        return file.key_error(f"{architecture}.block_count", f"tensor {name!r} is {problem}")

    def has_bias(weight: str) -> bool:
        is_block_product = layer_of(weight) is not None and role_of(weight) in PRODUCT_INPUTS
        return is_block_product and family.gguf_name(weight + ".bias") in file.tensors

    tensors = {name: tensor for name, tensor in file.tensors.items() if name != ROPE_FACTORS}
    found = _match(spec, tensors, family.gguf_name, has_bias, error)
    weights = {name: Weight(tensor, family.gguf_order(spec, role_of(name))) for name, tensor in found.items()}
    return Model(path, family, spec, Weights(weights), file.paths, gguf=file)


def _match(
    spec: Spec,
    tensors: dict[str, StoredTensor],
    stored_name: Callable[[str], str],
    has_bias: Callable[[str], bool],
    error: Callable[[str, str], InputError],
) -> dict[str, StoredTensor]:
    """The tensor behind each weight. None may be missing, misshapen or left over."""
    shapes = {}
    for weight, shape in spec.weight_shapes().items():
        shapes[weight] = shape
        if has_bias(weight):
            shapes[weight + ".bias"] = shape[:1]
    found = {}
    for weight, shape in shapes.items():
        name = stored_name("embed" if weight == "logits" and spec.tied_head else weight)
        if name not in tensors:
            raise error(name, "missing")
        if tensors[name].shape != shape:
            raise error(name, f"its shape is {tensors[name].shape}, but the model's settings give {shape}")
        tensors[name].require_decodable()
        found[weight] = tensors[name]
    if unused := tensors.keys() - {tensor.name for tensor in found.values()}:
        raise error(min(unused), "the model's settings leave no use for it")
    return found
