"""Gets a float32 network from transformers, for a checkpoint or for a GGUF of a native family."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from logitproof.errors import EngineError, InputError
from logitproof.families import FAMILIES
from logitproof.families.tensor_map import TensorMap
from logitproof.formats.adapter_config import base_folder
from logitproof.formats.safetensors_reader import (
    config_changes,
    read_checkpoint_tensors,
    read_safetensors,
    weight_files,
)
from logitproof.model.checkpoint import is_of_media_encoder, text_model_name
from logitproof.model.model import NativeModel


def load_checkpoint(folder: Path, attention: str, config: Any = None) -> Any:
    """Has transformers load the checkpoint, so that nothing of our own reading of the files is involved.

    Packed weights, mlx-lm's layout and adapters are the exception: transformers needs a GPU or another library there.
    """
    with loading(folder):
        config = copy.deepcopy(config) or read_config(folder)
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
        if absent := [x for x in report["missing_keys"] if not (x.startswith("pooler.") or is_of_media_encoder(x))]:
            raise ValueError(f"it has no {min(absent)}")
        return network.eval()


def read_config(folder: Path) -> Any:
    with loading(folder):
        config = transformers.AutoConfig.from_pretrained(base_folder(folder), trust_remote_code=False)
        for part in (config, config.get_text_config()):
            part.update(config_changes(folder))
        return config


def read_tokenizer(folder: Path) -> Any:
    with loading(folder):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def empty_network(config: Any) -> Any:
    """Builds a network whose stored tensors have no memory. The buffers that it computes itself are ready."""
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    with torch.device("meta"):
        network = _network_class(config)._from_config(config, **_options("eager"))
    for name, buffer in list(network.named_non_persistent_buffers()):
        owner, _, own_name = name.rpartition(".")
        network.get_submodule(owner)._buffers[own_name] = torch.empty_like(buffer, device="cpu")
    for each in network.state_dict(keep_vars=True).values():
        each._is_hf_initialized = True
    network.initialize_weights()
    return network.eval()


def _network_class(config: Any) -> Any:
    """Returns the class to load. A multimodal model is loaded whole, and runs text when it is given no image."""
    saved_as = next(iter(config.architectures or ()), "")
    choices = [transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING]
    if saved_as.endswith("ForSequenceClassification"):
        choices = [transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING]
    elif is_encoder(config) or re.search("(?<!Head)Model$", saved_as):
        # A decoder whose head is its embedding has logits even if it was saved without a head.
        is_tied_decoder = getattr(config, "tie_word_embeddings", False) and not is_encoder(config)
        choices = [*(choices if is_tied_decoder else ()), transformers.MODEL_MAPPING]
    for classes in choices:
        if type(config) in classes:
            return classes[type(config)]
    # Many multimodal models are in none of those lists, and still run on text alone.
    if saved_as.endswith(("ForConditionalGeneration", "ForCausalLM")) and hasattr(transformers, saved_as):
        return getattr(transformers, saved_as)
    raise ValueError(f"it has no language model of the type {config.model_type!r}")


def is_encoder(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING


def _decoded_weights(folder: Path) -> dict[str, Any] | None:
    """Returns all weights in float32 if some are packed or rearranged on disk, and otherwise None."""
    tensors = read_checkpoint_tensors(folder)
    if tensors == {each.name: each for path in weight_files(folder) for each in read_safetensors(path)}:
        return None
    weights = {}
    for name, tensor in tensors.items():
        values = torch.from_numpy((tensor if tensor.shape else replace(tensor, shape=(1,))).rows())
        values = values.reshape(tensor.shape)
        weights[name] = values.transpose(-1, -2).contiguous() if tensor.by_row else values
    return weights


def load_gguf(model: NativeModel, attention: str) -> Any:
    """Builds the network and fills it from our reader, because transformers' GGUF loader misreads some models."""
    values = _config_for(model)
    with loading(model.path):
        config = transformers.AutoConfig.for_model(**values, pad_token_id=None, bos_token_id=None, eos_token_id=None)
        network = transformers.AutoModelForCausalLM.from_config(config, **_options(attention))
        fill(network, model)
        return network.eval()


def network_map(network: Any, model: NativeModel) -> TensorMap:
    """Returns where the network holds each weight."""
    return model.settings.tensor_map(in_gguf=False, present=by_own_name(model, network.state_dict()))


def by_own_name(model: NativeModel, held: Mapping[str, Any], ending: str = "") -> dict[str, Any]:
    """Returns a network's tensors by the names that the family knows. Its modules need a dot as the `ending`."""
    return {model.settings.own_name(text_model_name(name + ending)): each for name, each in held.items()}


def fill(network: Any, model: NativeModel) -> None:
    """Gives the network the model's weights."""
    held = by_own_name(model, network.state_dict(keep_vars=True))
    for name, stack in model.stacks(network_map(network, model)).items():
        held[name].data = torch.from_numpy(stack.join(model.weights.lazy, lambda rows, _: rows).reshape(stack.shape))


def _config_for(model: NativeModel) -> dict[str, Any]:
    kin = (
        each
        for each in FAMILIES
        if each.architecture == model.family.architecture and each.suits(model.gguf_map.present)
    )
    for family in kin:
        if values := family.config_values(model.settings):
            graph = family.read_config(values, model.path)[0].graph()
            same = all(
                step.tap in graph and not any(step.op.mismatches(graph[step.tap].op)) for step in model.graph.steps
            )
            if same and model.graph.weight_shapes.keys() <= graph.weight_shapes.keys():
                return values
    raise InputError(f"{model.path}: no config of transformers is known to compute this file; give it the checkpoint")


def _options(attention: str) -> dict[str, Any]:
    return {"dtype": torch.float32, "attn_implementation": attention, "experts_implementation": "eager"}


@contextmanager
def loading(path: Path) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        yield
    except EngineError:
        raise
    except Exception as error:  # Its validators raise several unrelated types.
        reason = " ".join(str(error).split())
        raise EngineError(f"transformers could not load {path}: {reason[:300]}") from error
