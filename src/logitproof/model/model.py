"""Opens a checkpoint folder or a GGUF file as one kind of model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from logitproof.errors import InputError, NoReferenceError, VariantError
from logitproof.families import FAMILIES, MODEL_TYPES, WRAPPERS
from logitproof.families.family import Family
from logitproof.families.gguf_keys import PREDICTION_LAYERS
from logitproof.families.tensor_map import Stack, TensorMap
from logitproof.families.transforms import Reorder
from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.formats.gguf_reader import GGUFFile, read_gguf
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.formats.stored import FLOAT_TYPES, Array, StoredTensor, is_decodable
from logitproof.formats.tensor_types import is_quantized
from logitproof.graph.graph import Extent, Graph
from logitproof.graph.operators import Cache, Gate, Lookup, Norm
from logitproof.graph.rope import Rope
from logitproof.graph.scans import Scan
from logitproof.graph.step import Op
from logitproof.graph.taps import layer_of
from logitproof.graph.weights import Weight, Weights
from logitproof.model.checkpoint import checkpoint_files, read_checkpoint_config, text_model_name, with_shards_joined
from logitproof.model.dialects import as_text_model
from logitproof.model.pooling import checkpoint_pooling, gguf_pooling, known_pooling
from logitproof.model.prediction_blocks import prediction_weights
from logitproof.model.vocabulary import read_vocabulary

_NATIVE = "native: " + ", ".join(MODEL_TYPES)
_QUANTIZED_VECTOR = "it is quantized, and only matrices can be"
_OF_THE_TEXT = ("model.embed_tokens", "model.per_layer_", "model.layers.", "model.norm.", "model.hyper_", "lm_head.")


class MissingWeight(MalformedGGUF):
    weight: str


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    """A model of any family, native or not."""

    path: Path
    extent: Extent
    files: tuple[Path, ...]
    """These files decide what the model computes."""
    gguf: GGUFFile | None = None
    pooling: str | None = None

    @property
    def has_weights(self) -> bool:
        """Tells a model from a folder that has only its config, and perhaps its tokenizer."""
        return bool(self.gguf) or any(path.suffix == ".safetensors" for path in self.files)

    @property
    def header(self) -> GGUFFile:
        """Returns `gguf`, for a caller that is never given a checkpoint."""
        assert self.gguf
        return self.gguf


@dataclass(frozen=True, kw_only=True)
class NativeModel(ModelFiles):
    settings: Family
    extent: Graph
    weights: Weights
    unread_keys: tuple[str, ...] = ()
    """The config or the GGUF sets these keys, but neither transformers nor llama.cpp computes with them."""
    multimodal: bool = False
    prediction_weights: Mapping[str, Weight] = field(default_factory=dict)
    """These belong to the blocks that predict further tokens. There are none unless all are stored as expected."""

    @property
    def family(self) -> type[Family]:
        return type(self.settings)

    @property
    def graph(self) -> Graph:
        return self.extent

    @cached_property
    def gguf_map(self) -> TensorMap:
        """Says where its file has each weight, or where a file that is converted from it would."""
        return self.settings.tensor_map(in_gguf=True, present=self.gguf.tensors if self.gguf else ())

    def stored_weights(self) -> dict[str, Weight]:
        """Returns the weights that are stored on their own, which a tied head is not."""
        tied = "logits" if self.settings.tied_head else None
        return {name: weight for name, weight in self.weights.lazy.items() if name != tied}

    def all_weights(self) -> dict[str, Weight]:
        """Returns the stored weights, and those of the blocks that predict further tokens."""
        return {**self.stored_weights(), **self.prediction_weights}

    def stacks(self, tensor_map: TensorMap) -> dict[str, Stack]:
        return tensor_map.stacks_of(self.stored_weights())

    def gguf_order(self, tap: str) -> Array | None:
        """Says where an engine that keeps GGUF's order of rows has each column of a tap."""
        step = self.graph[tap]
        if step.weights and isinstance(transform := self.gguf_map.place(step.weights[0]).transform, Reorder):
            return transform.order(self.graph.widths[tap])
        if isinstance(step.op, Scan) and (heads := self.gguf_order(step.inputs[1])) is not None:
            return np.ravel(heads[:, None] * step.op.value_size + np.arange(step.op.value_size))
        return self.gguf_order(step.inputs[0]) if isinstance(step.op, Rope | Cache | Gate | Norm) else None

    def with_settings(self, **changes: Any) -> "NativeModel":
        settings = self.settings.changed(**changes)
        return replace(self, settings=settings, extent=settings.graph())

    def with_ops(self, ops: Mapping[str, Op]) -> "NativeModel":
        return replace(self, extent=self.graph.with_ops(ops))


def open_model(path: Path) -> NativeModel:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    return _open_checkpoint(path) if path.is_dir() else model_from_gguf(read_gguf(path))


def is_adapter_file(file: GGUFFile | None) -> bool:
    return file is not None and file.metadata.get("general.type") == "adapter"


def require_model(file: GGUFFile) -> None:
    if is_adapter_file(file):
        raise file.unsupported("this is an adapter, not a model; verify it with its PEFT folder as --source")
    if not file.tensors:
        raise file.unsupported("this file holds no weights")


def _open_checkpoint(folder: Path) -> NativeModel:
    values = read_checkpoint_config(folder)
    multimodal = str(values.get("model_type")) in WRAPPERS
    settings, unread_keys = _read_settings(values, folder, multimodal=multimodal)
    stored, pooling = read_checkpoint_tensors(folder), checkpoint_pooling(folder)
    tensors = _text_tensors(stored, settings, multimodal=multimodal)
    tensor_map = settings.tensor_map(in_gguf=False, present=tensors)
    predicting = prediction_weights(settings, tensor_map, tensors)
    # transformers does not load the blocks that predict further tokens.
    further = tuple(f"{settings.blocks}.{settings.layers + each}." for each in range(settings.prediction_layers))
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(further)}
    settings = settings.changed(prediction_layers=len(further) if predicting else 0, pooling=known_pooling(pooling))
    # A stored head is used even where the config ties it, as in transformers. An embedding model may have none.
    may_tie = settings.tied_head or bool(pooling) or (multimodal and values.get("tie_word_embeddings", True))
    settings = settings.changed(tied_head=may_tie and tensor_map.name("logits") not in tensors)
    graph = settings.graph()
    tables = {tensor_map.name(tap) for tap in graph.ops(Lookup)}
    if odd := next((x for name, x in tensors.items() if x.type not in FLOAT_TYPES and name not in tables), None):
        raise VariantError(f"{folder}: the built-in reference has no use for tensor {odd.name!r} of type {odd.type}")
    stacks = _expected_stacks(graph, settings, tensor_map)
    weights = _weights(graph, stacks, tensors, lambda name, _, why: InputError(f"{folder}: tensor {name!r}: {why}"))
    # GPTQ's packers give every matrix a bias, of zeros where the model has none.
    if unused := [x for x in tensors.keys() - stacks.keys() if not x.endswith(".bias") or tensors[x].rows().any()]:
        raise VariantError(f"{folder}: the built-in reference has no use for tensor {min(unused)!r}")
    return NativeModel(
        path=folder,
        settings=settings,
        extent=graph,
        weights=weights,
        files=checkpoint_files(folder, stored),
        pooling=pooling,
        unread_keys=unread_keys,
        multimodal=multimodal,
        prediction_weights=predicting,
    )


def _read_settings(values: dict[str, Any], folder: Path, *, multimodal: bool) -> tuple[Family, tuple[str, ...]]:
    path = folder / "config.json"
    if multimodal:
        if not isinstance(values.get("text_config"), dict):
            raise InputError(f"{path}: text_config is missing")
        usual = WRAPPERS[values["model_type"]]
        vision = {key: values[key] for key in values.keys() & usual.declarations.keys() & {"vision_config"}}
        values = {"model_type": usual.model_type} | values["text_config"] | vision
    kind = values.get("model_type")
    family = next((family for family in FAMILIES if family.has_model_type(kind)), None)
    if family is None:
        raise NoReferenceError(f"{folder}: unsupported architecture {kind!r}; {_NATIVE}")
    try:
        settings, unread_keys = family.read_config(values, path)
        return settings.as_stored(), unread_keys
    except InputError as error:
        # transformers leaves out of a text_config the sizes that equal its defaults, and only it knows those.
        raise VariantError(str(error)) if multimodal else error from None


def _text_tensors(stored: dict[str, StoredTensor], settings: Family, *, multimodal: bool) -> dict[str, StoredTensor]:
    stored = with_shards_joined(stored)
    # gpt-oss turns its experts where it packs them, so their name must tell the two forms apart.
    named = {f"{name}_blocks" if tensor.by_row else name: tensor for name, tensor in stored.items()}
    tensors = {settings.own_name(text_model_name(name)): tensor for name, tensor in named.items()}
    base, _, embedding = settings.tensor_map(in_gguf=False).name("embed").partition(".")
    if embedding in tensors:
        # Some models are saved without the wrapper that holds the output head.
        tensors = {name if name.startswith("lm_head.") else f"{base}.{name}": each for name, each in tensors.items()}
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not settings.is_idle(name) and (name.startswith(_OF_THE_TEXT) or not multimodal)
    }


def model_from_gguf(file: GGUFFile) -> NativeModel:
    require_model(file)
    file = as_text_model(file)
    path, architecture = file.paths[0], file.architecture
    families = [family for family in FAMILIES if family.architecture == architecture]
    if not families:
        raise NoReferenceError(f"{path}: unsupported architecture {architecture!r}; {_NATIVE}")
    family = next((family for family in families if family.suits(file.tensors)), families[0])
    tensors = {name: tensor for name, tensor in file.tensors.items() if name not in family.rope_tables}
    if odd := next((tensor for tensor in tensors.values() if not is_decodable(tensor.type)), None):
        raise VariantError(f"{path}: tensor {odd.name!r} has type {odd.type}, which cannot be decoded")
    settings, unread_keys = family.read_gguf(file)
    read_vocabulary(file)
    tensor_map, pooling = settings.tensor_map(in_gguf=True, present=tensors), gguf_pooling(file)
    blocks = settings.stored_layers
    settings = settings.changed(biased=tensor_map.biased_taps(blocks), pooling=known_pooling(pooling))
    graph = settings.graph()
    stacks = _expected_stacks(graph, settings, tensor_map)
    unused = sorted(
        name
        for name in tensors.keys() - stacks.keys()
        if not (settings.is_idle(name) or layer_of(name) in range(settings.layers, blocks))
    )
    if uncounted := next((x for x in unused if ".nextn." in x and (layer_of(x) or 0) < settings.layers), None):
        problem = f"it does not count the block of {uncounted!r}, which predicts further tokens"
        raise file.key_error(f"{architecture}.{PREDICTION_LAYERS}", problem)
    # This comes before the shapes, which mean something else in a variant with other tensors.
    if strange := next((name for name in unused if (layer_of(name) or 0) < settings.layers), None):
        raise VariantError(f"{path}: the built-in reference has no use for tensor {strange!r}")

    def error(name: str, weight: str, problem: str) -> InputError:
        if name in file.tensors:
            return file.tensor_error(name, problem)
        missing = file.key_error(f"{architecture}.block_count", f"tensor {name!r} is {problem}", MissingWeight)
        missing.weight = weight
        return missing

    weights = _weights(graph, stacks, tensors, error)
    if unused:
        raise file.tensor_error(unused[0], f"block_count is {blocks}, which leaves no use for it")
    return NativeModel(
        path=path,
        settings=settings,
        extent=graph,
        weights=weights,
        files=file.paths,
        gguf=file,
        pooling=pooling,
        unread_keys=unread_keys,
        prediction_weights=prediction_weights(settings, tensor_map, tensors),
    )


def _expected_stacks(graph: Graph, settings: Family, tensor_map: TensorMap) -> dict[str, Stack]:
    tied = "logits" if settings.tied_head else None
    return tensor_map.stacks({name: shape for name, shape in graph.weight_shapes.items() if name != tied})


def _weights(
    graph: Graph,
    stacks: dict[str, Stack],
    tensors: dict[str, StoredTensor],
    error: Callable[[str, str, str], InputError],
) -> Weights:
    """No tensor may be missing or misshapen. `error` takes a tensor's name, its first weight, and the problem."""
    found: dict[str, Weight] = {}
    for name, stack in stacks.items():
        first = next(iter(stack.members))
        if name not in tensors:
            raise error(name, first, "missing")
        if stack.holds_vectors and is_quantized(tensors[name].type):
            raise error(name, first, _QUANTIZED_VECTOR)
        if not stack.fits(tensors[name]):
            raise error(name, first, f"its shape is {tensors[name].shape}, but the model's settings give {stack.shape}")
        found |= stack.split(tensors[name])
    # Only a tied head has no tensor of its own.
    return Weights({name: found.get(name) or found["embed"] for name in graph.weight_shapes})
