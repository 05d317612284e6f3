"""Generates a checkpoint from a seed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from logitproof.errors import InputError
from logitproof.families.llama import Llama
from logitproof.formats.files import replacing, sha256_file, write_json
from logitproof.formats.safetensors_reader import SINGLE_FILE
from logitproof.formats.stored import Array
from logitproof.formats.validation import Closed, Sha256


class Recipe(Closed):
    config: dict[str, Any]
    seed: int
    scale: float
    sha256: Sha256 | None
    """The generated weights file must have this hash."""


def generate(recipe: Recipe, folder: Path) -> None:
    write_json(folder / "config.json", recipe.config)
    settings, _ = Llama.read_config(recipe.config, folder / "config.json")
    # NumPy promises never to change this generator's stream, which it does not promise for default_rng.
    random = np.random.RandomState(recipe.seed)
    weights = {
        # Gains scatter around 1, so that a norm that forgets its weight shows.
        name: random.normal(len(shape) == 1, recipe.scale, shape)
        for name, shape in settings.graph().weight_shapes.items()
        if not (name == "logits" and settings.tied_head)
    }
    write_weights(weights, settings, folder)
    if recipe.sha256 not in (None, found := sha256_file(folder / SINGLE_FILE)):
        raise InputError(f"the generated weights have SHA-256 {found}, but {recipe.sha256} is pinned")


def write_weights(weights: Mapping[str, Array], settings: Any, folder: Path) -> None:
    names = settings.tensor_map(in_gguf=False)
    tensors = {names.name(name): values.astype(np.float32) for name, values in weights.items()}
    with replacing(folder / SINGLE_FILE) as scratch:
        safetensors.numpy.save_file(tensors, scratch, {"format": "pt"})
