"""Gets a float32 network from transformers, for a checkpoint or for a GGUF of a native family."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from logitproof.errors import EngineError, InputError
from logitproof.families import FAMILIES
from logitproof.families.decoder.config import config_values, read_config
from logitproof.families.decoder.settings import Spec
from logitproof.families.tensor_map import stacks
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.formats.scaled_tensors import ScaledTensor
from logitproof.graph.rope import single
from logitproof.graph.taps import role_of
from logitproof.model.model import Model


def load_checkpoint(folder: Path, attention: str, config: Any = None) -> Any:
    """Loaded by transformers itself, so that nothing of our reading of the files is involved.

    FP8 and MXFP4 weights are the exception: transformers needs a GPU for them, or rounds them to bfloat16.
    """
    with _loading(folder):
        config = copy.deepcopy(config) or transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        weights = _decoded_weights(folder)
        for part in (config, config.get_text_config()) if weights else ():
            vars(part).pop("quantization_config", None)
        network, report = _network_class(config).from_pretrained(
            None if weights else folder,
            state_dict=weights,
            config=config,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **_options(attention),
        )
        # transformers would fill these with random numbers.
        if absent := report["missing_keys"]:
            raise ValueError(f"it has no {min(absent)}")
        return network.eval()


def _network_class(config: Any) -> Any:
    """A multimodal model is loaded whole, and runs text when it is given no image."""
    for classes in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in classes:
            return classes[type(config)]
    raise ValueError(f"it has no language model of the type {config.model_type!r}")


def _decoded_weights(folder: Path) -> dict[str, Any] | None:
    """None for a checkpoint that has no scaled weights."""
    tensors = read_checkpoint_tensors(folder)
    if not any(isinstance(tensor, ScaledTensor) for tensor in tensors.values()):
        return None
    weights = {}
    for name, tensor in tensors.items():
        values = torch.from_numpy(np.array((tensor if tensor.shape else replace(tensor, shape=(1,))).rows()))
        values = values.reshape(tensor.shape)
        # gpt-oss stores its packed experts with a row for each output, and computes with their transpose.
        is_transposed = isinstance(tensor, ScaledTensor) and tensor.levels.name.endswith("_blocks")
        weights[name] = values.transpose(-1, -2).contiguous() if is_transposed else values
    return weights


def load_gguf(model: Model, attention: str) -> Any:
    """Filled from our reader, because transformers' GGUF loader misreads some models."""
    values = _config_for(model, frozenset(role_of(name) for name in model.weights.lazy if name.endswith(".bias")))
    with _loading(model.path):
        config = transformers.AutoConfig.for_model(**values, pad_token_id=None, bos_token_id=None, eos_token_id=None)
        network = transformers.AutoModelForCausalLM.from_config(config, **_options(attention))
        fill(network, model)
        return network.eval()


def fill(network: Any, model: Model) -> None:
    """Gives the network the model's weights."""
    family, weights = model.family, model.stored_weights()
    for name, stack in stacks({name: each.shape for name, each in weights.items()}, family.parameter_name).items():
        rows = np.concatenate([weights[member].values() for member in stack.members]).reshape(stack.shape)
        is_gain = role_of(next(iter(stack.members))) in model.spec.norms
        network.get_parameter(name).data = torch.from_numpy(rows - family.norm_offset if is_gain else rows)


def _config_for(model: Model, biased_roles: frozenset[str]) -> dict[str, Any]:
    for family in FAMILIES:
        if (family.architecture, family.has_experts) == (model.family.architecture, model.family.has_experts):
            values = config_values(family, model.spec, biased_roles)
            config = read_config(family, values, model.path)
            if _rounded(config.spec) == _rounded(model.spec) and biased_roles <= config.biased_roles:
                return values
    raise InputError(f"{model.path}: transformers has no config that computes what this file describes")


def _rounded(spec: Spec) -> tuple[Any, ...]:
    rotaries = [spec.rotary_at(layer) for layer in range(spec.layers)]
    tables = [[single(factor) for factor in each.factors + each.long_factors] for each in rotaries]
    rest = [replace(each, factors=(), long_factors=()) for each in rotaries]
    return replace(spec, rotary=rest[0], local_rotary=None), tables, rest


def _options(attention: str) -> dict[str, Any]:
    return {"dtype": torch.float32, "attn_implementation": attention, "experts_implementation": "eager"}


@contextmanager
def _loading(path: Path) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except Exception as error:  # Its validators raise several unrelated types.
        reason = " ".join(str(error).split())
        raise EngineError(f"transformers could not load {path}: {reason[:300]}") from error
