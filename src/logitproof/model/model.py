"""Opens a checkpoint folder or a GGUF file as one kind of Model."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from logitproof.errors import InputError, NoReferenceError, VariantError
from logitproof.families import FAMILIES
from logitproof.families.decoder.config import Config, read_config
from logitproof.families.decoder.gguf import read_gguf_spec
from logitproof.families.decoder.settings import Extent, Spec
from logitproof.families.family import Family
from logitproof.families.tensor_map import stacks
from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile, read_gguf
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.formats.stored import StoredTensor, is_decodable
from logitproof.graph.taps import layer_of, role_of
from logitproof.graph.weights import Weight, Weights
from logitproof.model.checkpoint import checkpoint_files, read_checkpoint_config, text_model_name
from logitproof.model.dialects import as_text_model
from logitproof.model.pooling import checkpoint_pooling, gguf_pooling
from logitproof.model.vocabulary import read_vocabulary

_NATIVE = "native: " + ", ".join(family.model_type for family in FAMILIES)
# Multimodal models that run text through their `text_config` unchanged, with the family that it has by default.
_WRAPPERS = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    **dict.fromkeys(("llava", "llava_next", "idefics3", "smolvlm", "voxtral"), "llama"),
    **dict.fromkeys(("llava_onevision", "internvl", "qwen2_audio"), "qwen2"),
}
_OF_THE_TEXT = ("model.embed_tokens.", "model.layers.", "model.norm.", "lm_head.")


class MissingWeight(MalformedGGUF):
    weight: str


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    """A model of any family, native or not."""

    path: Path
    spec: Extent
    files: tuple[Path, ...]
    """Every file that decides what the model computes."""
    gguf: GGUFFile | None = None
    pooling: str | None = None


@dataclass(frozen=True, kw_only=True)
class Model(ModelFiles):
    family: Family
    spec: Spec
    weights: Weights
    unread_keys: tuple[str, ...] = ()
    """Of the config or the GGUF. They are set, but neither transformers nor llama.cpp computes with them."""
    multimodal: bool = False

    def stored_weights(self) -> dict[str, Weight]:
        """The weights that are stored on their own, which a tied head is not."""
        tied = "logits" if self.spec.tied_head else None
        return {name: weight for name, weight in self.weights.lazy.items() if name != tied}

    def respecified(self, **changes: Any) -> "Model":
        return replace(self, spec=replace(self.spec, **changes))


def open_model(path: Path) -> Model:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    return _open_checkpoint(path) if path.is_dir() else model_from_gguf(read_gguf(path))


def require_model(file: GGUFFile) -> None:
    if file.metadata.get("general.type") == "adapter":
        raise file.unsupported("this is an adapter, not a model; merge it into its base first")
    if not file.tensors:
        raise file.unsupported("this file holds no weights")


def _open_checkpoint(folder: Path) -> Model:
    values = read_checkpoint_config(folder)
    multimodal = str(values.get("model_type")) in _WRAPPERS
    family, config = _read_family(values, folder, multimodal)
    stored, pooling = read_checkpoint_tensors(folder), checkpoint_pooling(folder)
    tensors = _text_tensors(stored, multimodal)
    # A stored head is used even where the config ties it, as in transformers. An embedding model may have none.
    may_tie = config.spec.tied_head or bool(pooling) or (multimodal and values.get("tie_word_embeddings", True))
    spec = replace(config.spec, tied_head=may_tie and family.checkpoint_name("logits") not in tensors)
    if packed := next((each for each in tensors.values() if each.type not in ("F32", "F16", "BF16", "F64")), None):
        raise VariantError(f"{folder}: tensor {packed.name!r} is quantized in a way other than FP8 or MXFP4")
    found, unused = _match(
        spec,
        tensors,
        family.parameter_name if family.parameter_name("blk.0.gate.0") in tensors else family.checkpoint_name,
        has_bias=lambda weight: role_of(weight) in config.biased_roles,
        error=lambda name, _, problem: InputError(f"{folder}: tensor {name!r}: {problem}"),
    )
    if unused:
        raise VariantError(f"{folder}: the built-in reference has no use for tensor {unused[0]!r}")
    weights = {
        name: Weight(tensor, offset=family.norm_offset * (role_of(name) in spec.norms))
        for name, tensor in found.items()
    }
    return Model(
        path=folder,
        family=family,
        spec=spec,
        weights=Weights(weights),
        files=checkpoint_files(folder, stored),
        pooling=pooling,
        unread_keys=config.unread_keys,
        multimodal=multimodal,
    )


def _read_family(values: dict[str, Any], folder: Path, multimodal: bool) -> tuple[Family, Config]:
    path = folder / "config.json"
    if multimodal:
        if not isinstance(values.get("text_config"), dict):
            raise InputError(f"{path}: text_config is missing")
        values = {"model_type": _WRAPPERS[values["model_type"]]} | values["text_config"]
    kind = values.get("model_type")
    family = next((family for family in FAMILIES if kind == family.model_type), None)
    if family is None:
        raise NoReferenceError(f"{folder}: unsupported architecture {kind!r}; {_NATIVE}")
    try:
        return family, read_config(family, values, path)
    except InputError as error:
        # transformers leaves out of a text_config the sizes that equal its defaults, and only it knows those.
        raise VariantError(str(error)) if multimodal else error from None


def _text_tensors(stored: dict[str, StoredTensor], multimodal: bool) -> dict[str, StoredTensor]:
    tensors = {text_model_name(name): tensor for name, tensor in stored.items()}
    if "embed_tokens.weight" in tensors:
        # An embedding model is saved without the wrapper that holds the output head.
        tensors = {name if name.startswith("lm_head.") else f"model.{name}": each for name, each in tensors.items()}
    return {
        name: tensor
        for name, tensor in tensors.items()
        # Old checkpoints saved RoPE's frequencies, which transformers computes again from the config.
        if not name.endswith(".rotary_emb.inv_freq") and (name.startswith(_OF_THE_TEXT) or not multimodal)
    }


def model_from_gguf(file: GGUFFile) -> Model:
    require_model(file)
    file = as_text_model(file)
    path, architecture = file.paths[0], file.metadata[ARCHITECTURE]
    families = [family for family in FAMILIES if family.architecture == architecture]
    if not families:
        raise NoReferenceError(f"{path}: unsupported architecture {architecture!r}; {_NATIVE}")
    routed = any(".ffn_gate_inp." in name for name in file.tensors)
    family = next((family for family in families if family.has_experts == routed), families[0])
    family = family.laid_out_as(file.tensors)
    # Before the shapes, which mean something else in a variant with other tensors.
    known = {stem + suffix for _, stem in family.names.values() for suffix in (".weight", ".bias")}
    tensors = {name: tensor for name, tensor in file.tensors.items() if name not in family.rope_tables}
    for name, tensor in tensors.items():
        if re.sub(r"^blk\.\d{1,9}\.", "blk.{}.", name) not in known:
            raise VariantError(f"{path}: the built-in reference has no use for tensor {name!r}")
        if not is_decodable(tensor.type):
            raise VariantError(f"{path}: tensor {name!r} has type {tensor.type}, which cannot be decoded")
    spec, unread_keys = read_gguf_spec(family, file)
    read_vocabulary(file)

    def error(name: str, weight: str, problem: str) -> InputError:
        if name in file.tensors:
            return file.tensor_error(name, problem)
        missing = file.key_error(f"{architecture}.block_count", f"tensor {name!r} is {problem}", MissingWeight)
        missing.weight = weight
        return missing

    def has_bias(weight: str) -> bool:
        role = role_of(weight)
        plain = role in spec.products and not (role == "router" or spec.is_expert_role(role))
        return plain and layer_of(weight) is not None and family.gguf_name(weight + ".bias") in file.tensors

    found, unused = _match(spec, tensors, family.gguf_name, has_bias, error)
    if uncounted := next((name for name in unused if (layer_of(name) or 0) >= spec.layers), None):
        raise file.tensor_error(uncounted, f"block_count is {spec.layers}, which leaves no use for it")
    if unused:
        raise VariantError(f"{path}: the built-in reference has no use for tensor {unused[0]!r}")
    weights = {name: Weight(tensor, family.gguf_order(spec, role_of(name))) for name, tensor in found.items()}
    return Model(
        path=path,
        family=family,
        spec=spec,
        weights=Weights(weights),
        files=file.paths,
        gguf=file,
        pooling=gguf_pooling(file),
        unread_keys=unread_keys,
    )


def _match(
    spec: Spec,
    tensors: dict[str, StoredTensor],
    stored_name: Callable[[str], str],
    has_bias: Callable[[str], bool],
    error: Callable[[str, str, str], InputError],
) -> tuple[dict[str, StoredTensor], list[str]]:
    """The tensor behind each weight, none of which may be missing or misshapen, and the names that are left over."""
    shapes = {}
    for weight, shape in spec.weight_shapes().items():
        if not (weight == "logits" and spec.tied_head):
            shapes[weight] = shape
        if has_bias(weight):
            shapes[weight + ".bias"] = shape[:1]
    found: dict[str, StoredTensor] = {}
    expected = stacks(shapes, stored_name)
    for name, stack in expected.items():
        first = next(iter(stack.members))
        if name not in tensors:
            raise error(name, first, "missing")
        if tensors[name].shape != stack.shape:
            raise error(name, first, f"its shape is {tensors[name].shape}, but the model's settings give {stack.shape}")
        found |= stack.split(tensors[name])
    weights = {weight: found[weight] for weight in shapes} | ({"logits": found["embed"]} if spec.tied_head else {})
    return weights, sorted(tensors.keys() - expected.keys())
