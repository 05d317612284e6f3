"""Opens a checkpoint folder or a GGUF file as one kind of Model."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from logitproof.errors import InputError, NoReferenceError
from logitproof.formats.files import read_json_object
from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile, read_gguf
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.formats.stored import StoredTensor
from logitproof.model.config_spec import read_config
from logitproof.model.families import FAMILIES
from logitproof.model.family import Family
from logitproof.model.gguf_spec import read_gguf_spec
from logitproof.model.spec import Extent, Spec
from logitproof.model.stacking import stacks
from logitproof.model.taps import layer_of, role_of
from logitproof.model.vocabulary import read_vocabulary
from logitproof.model.weights import Weight, Weights

CHECKPOINT_SIDE_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
ADAPTER_CONFIG = "adapter_config.json"
MAX_CONFIG_BYTES = 2**24
_NATIVE = "native: " + ", ".join(family.model_type for family in FAMILIES)
# Old checkpoints saved the first; transformers computes it again from the config. The others see only images.
_NOT_OF_THE_TEXT = re.compile(r".*\.rotary_emb\.inv_freq|(model\.)?(vision_tower|multi_modal_projector)\..*")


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


@dataclass(frozen=True, kw_only=True)
class Model(ModelFiles):
    family: Family
    spec: Spec
    weights: Weights
    unread_keys: tuple[str, ...] = ()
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


def read_checkpoint_config(folder: Path) -> dict[str, Any]:
    # Beside a model's own files, transformers would apply the adapter and we would not.
    if (folder / ADAPTER_CONFIG).is_file():
        raise InputError(f"{folder}: this holds a LoRA adapter ({ADAPTER_CONFIG}); merge it into its base model first")
    if not (folder / "config.json").is_file():
        hint = "; name one of its GGUF files" * any(folder.glob("*.gguf"))
        raise InputError(f"{folder}: not a checkpoint folder: it has no config.json{hint}")
    return read_json_object(folder / "config.json", MAX_CONFIG_BYTES)


def checkpoint_files(folder: Path, tensors: dict[str, StoredTensor]) -> tuple[Path, ...]:
    files = {tensor.path for tensor in tensors.values()} | {folder / name for name in CHECKPOINT_SIDE_FILES}
    return tuple(sorted(path for path in files if path.is_file()))


def require_model(file: GGUFFile) -> None:
    if file.metadata.get("general.type") == "adapter":
        raise file.unsupported("this is an adapter, not a model; merge it into its base first")
    if not file.tensors:
        raise file.unsupported("this file holds no weights")


def _open_checkpoint(folder: Path) -> Model:
    values = read_checkpoint_config(folder)
    kind = values.get("model_type")
    family = next((family for family in FAMILIES if kind and kind in (family.model_type, family.wrapped_by)), None)
    if family is None:
        raise NoReferenceError(f"{folder}: unsupported architecture {kind!r}; {_NATIVE}")
    if multimodal := kind == family.wrapped_by:
        if not isinstance(values.get("text_config"), dict):
            raise InputError(f"{folder / 'config.json'}: text_config is missing")
        values = values["text_config"] | {key: values[key] for key in ("quantization_config",) if key in values}
    config = read_config(family, values, folder / "config.json")
    stored = read_checkpoint_tensors(folder)
    tensors = {text_model_name(name): each for name, each in stored.items() if not _NOT_OF_THE_TEXT.fullmatch(name)}
    # A stored head is used even where the config ties it, as in transformers.
    spec = replace(config.spec, tied_head=config.spec.tied_head and family.checkpoint_name("logits") not in tensors)
    found = _match(
        spec,
        tensors,
        family.parameter_name if family.parameter_name("blk.0.gate.0") in tensors else family.checkpoint_name,
        has_bias=lambda weight: role_of(weight) in config.biased_roles,
        error=lambda name, _, problem: InputError(f"{folder}: tensor {name!r}: {problem}"),
    )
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
        unread_keys=config.unread_keys,
        multimodal=multimodal,
    )


def text_model_name(name: str) -> str:
    """A multimodal checkpoint's name for a tensor, as the text model alone has it."""
    return name.removeprefix("language_model.").replace("model.language_model.", "model.", 1)


def model_from_gguf(file: GGUFFile) -> Model:
    path = file.paths[0]
    architecture = file.metadata[ARCHITECTURE]
    require_model(file)
    families = [family for family in FAMILIES if family.architecture == architecture]
    if not families:
        raise NoReferenceError(f"{path}: unsupported architecture {architecture!r}; {_NATIVE}")
    routed = any(".ffn_gate_inp." in name for name in file.tensors)
    family = next((family for family in families if family.has_experts == routed), families[0])
    # Before the shapes, which mean something else in a variant with other tensors.
    known = {stem + suffix for _, stem in family.names.values() for suffix in (".weight", ".bias")}
    tensors = {name: tensor for name, tensor in file.tensors.items() if name not in family.rope_tables}
    for name in tensors:
        if re.sub(r"^blk\.\d+", "blk.{}", name) not in known:
            raise file.unsupported(f"tensor {name!r} is not supported in the {architecture} architecture")
    spec = read_gguf_spec(family, file)
    read_vocabulary(file)

    def error(name: str, weight: str, problem: str) -> InputError:
        if name in file.tensors:
            return file.tensor_error(name, problem)
        missing = file.key_error(f"{architecture}.block_count", f"tensor {name!r} is {problem}", MissingWeight)
        missing.weight = weight
        return missing

    def has_bias(weight: str) -> bool:
        role = role_of(weight)
        fused = sum(names == family.names[role] for names in family.names.values()) > 1
        plain = role in spec.products and not (fused or role == "router" or spec.is_expert_role(role))
        return plain and layer_of(weight) is not None and family.gguf_name(weight + ".bias") in file.tensors

    found = _match(spec, tensors, family.gguf_name, has_bias, error)
    weights = {name: Weight(tensor, family.gguf_order(spec, role_of(name))) for name, tensor in found.items()}
    return Model(path=path, family=family, spec=spec, weights=Weights(weights), files=file.paths, gguf=file)


def _match(
    spec: Spec,
    tensors: dict[str, StoredTensor],
    stored_name: Callable[[str], str],
    has_bias: Callable[[str], bool],
    error: Callable[[str, str, str], InputError],
) -> dict[str, StoredTensor]:
    """The tensor behind each weight. None may be missing, misshapen or left over."""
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
        tensors[name].require_decodable()
        found |= stack.split(tensors[name])
    if unused := tensors.keys() - expected.keys():
        raise error(min(unused), "", "the model's settings leave no use for it")
    return {weight: found[weight] for weight in shapes} | ({"logits": found["embed"]} if spec.tied_head else {})
