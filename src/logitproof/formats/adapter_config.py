"""Reads a PEFT adapter's settings, refuses the variants that are not implemented, and finds its base."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, FiniteFloat, PositiveInt

from logitproof.errors import InputError, UnsupportedError
from logitproof.formats.files import read_json_object, resolved
from logitproof.formats.validation import validated
from logitproof.locations import user_path

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MERGE_IT = "merge it with PEFT's merge_and_unload(), and give the saved result instead"

# These steer only the training, or say which tensors were saved.
_INERT_KEYS = (
    *("auto_mapping", "bias", "inference_mode", "layers_pattern", "lora_dropout", "megatron_core", "peft_version"),
    *("qalora_group_size", "runtime_config", "task_type"),
    *(f"{start}_config" for start in ("astra", "corda", "eva", "loftq", "lora_ga")),
    # PEFT overrules this key by the class of each module.
    "fan_in_fan_out",
)
# The other ways to start, such as PiSSA's, change the base's weights as the adapter is loaded.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
_VARIANTS = {"use_dora": "DoRA", "alora_invocation_tokens": "aLoRA", "use_qalora": "QA-LoRA"}
_MOST_BYTES = 2**22


def _regular_expression(text: str) -> str:
    try:
        re.compile(f"({text})")
    except re.error as error:
        raise ValueError(f"{text!r} is no regular expression: {error.msg}") from error
    return text


_Pattern = Annotated[str, AfterValidator(_regular_expression)]


class AdapterConfig(BaseModel):
    """Has PEFT's names and defaults."""

    model_config = ConfigDict(frozen=True, defer_build=True, strict=True)

    base_model_name_or_path: Annotated[str, Field(pattern=r"^[^\x00]{1,1000}$")]
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    lora_bias: bool = False
    rank_pattern: dict[_Pattern, PositiveInt] = {}
    alpha_pattern: dict[_Pattern, FiniteFloat] = {}
    target_modules: _Pattern | list[str] | None = None
    exclude_modules: _Pattern | list[str] = []
    layers_to_transform: int | list[int] = []
    target_parameters: list[str] = []
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def targets_module(self, module: str) -> bool:
        """Says whether PEFT would load an update of this module."""
        targets, layers = self.target_modules, self.layers_to_transform
        if _names(self.exclude_modules, module):
            return False
        if targets in (None, "all-linear") or (isinstance(targets, list) and module in targets):
            return True
        layers = [] if isinstance(targets, str) else [layers] if isinstance(layers, int) else layers
        is_in_layers = not layers or any(f".{layer}." in module for layer in layers)
        return is_in_layers and _names(targets or [], module)

    def targets_parameter(self, parameter: str) -> bool:
        return _names(self.target_parameters, parameter)


def _by_pattern(values: Mapping[str, float], module: str, usual: float) -> float:
    return next((value for pattern, value in values.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)), usual)


def _names(chosen: str | list[str], name: str) -> bool:
    """A text is a regular expression for the whole name, and a list holds endings."""
    if isinstance(chosen, str):
        return bool(re.fullmatch(chosen, name))
    return any(f".{name}".endswith(f".{each}") for each in chosen)


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def read_adapter_config(folder: Path) -> AdapterConfig:
    path = folder / ADAPTER_CONFIG
    if any((folder / name).is_file() for name in ("model.safetensors", "model.safetensors.index.json")):
        raise InputError(
            f"{folder}: this holds both a model and an adapter, so it is unclear whether the adapter is merged; "
            f"remove {ADAPTER_CONFIG} if it is, and otherwise give the adapter a folder of its own"
        )
    values = {key: value for key, value in read_json_object(path, _MOST_BYTES).items() if value is not None}
    if "peft_type" not in values:
        raise InputError(f"{path}: it has no peft_type, so it is not the config of a PEFT adapter")
    for key, value in values.items():
        if not _is_implemented(key, value):
            variant = f", which is {_VARIANTS[key]}," if key in _VARIANTS else ""
            raise UnsupportedError(
                f"{path}: {key[:60]} = {json.dumps(value)[:60]}{variant} is not implemented; {MERGE_IT}"
            )
    return validated(AdapterConfig, values, path)


def _is_implemented(key: str, value: Any) -> bool:
    if key == "peft_type":
        return bool(value == "LORA")
    if key == "init_lora_weights":
        return value in _PLAIN_STARTS
    return not value or key in AdapterConfig.model_fields or key in _INERT_KEYS


def adapter_weights(folder: Path) -> Path:
    if not (path := folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{folder}: no {ADAPTER_WEIGHTS}; pickled weights are never loaded, so save it again")
    return path


def local_base(adapter: Path) -> Path | None:
    """Returns the base if it is named by a path. A relative one starts here, or at any folder around the adapter."""
    named = user_path(read_adapter_config(adapter).base_model_name_or_path)
    places = (named, *(start / named for start in resolved(adapter / ADAPTER_CONFIG).parents))
    # A name may be longer than the system allows.
    with suppress(OSError):
        return next((each for each in places if (each / "config.json").is_file() or is_adapter(each)), None)
    return None


def base_folder(folder: Path) -> Path:
    """Returns an adapter's base, from the disk or from the Hub's cache. Any other checkpoint is its own base."""
    if not is_adapter(folder):
        return folder
    if not (base := local_base(folder) or _cached_base(read_adapter_config(folder))):
        raise missing_base(folder)
    if is_adapter(base):
        raise UnsupportedError(f"{folder}: its base {base} is an adapter too; {MERGE_IT}")
    return base


def missing_base(adapter: Path, reason: str = "no such checkpoint folder") -> InputError:
    return InputError(
        f"{adapter}: the adapter's base, {read_adapter_config(adapter).base_model_name_or_path!r}, was not found "
        f"({reason}). Set base_model_name_or_path in its {ADAPTER_CONFIG} to the base's folder or its name on the Hub"
    )


def _cached_base(config: AdapterConfig) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, OSError):
        cached = try_to_load_from_cache(config.base_model_name_or_path, "config.json", revision=config.revision)
        return Path(cached).parent if isinstance(cached, str) else None
    return None
