"""Random GGUF files with the shapes of published models."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from logitproof.families.family import Family
from logitproof.families.llama import Llama
from logitproof.formats.blocks import unpack
from logitproof.formats.gguf_writer import PendingTensor, typed, write_gguf
from logitproof.formats.stored import Array


def llama_config(vocabulary: int, width: int, ffn_width: int, blocks: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": ffn_width,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "rope_theta": 5e5,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    }


SMOLLM2_360M = llama_config(49152, 960, 2560, 32, 15, 5)
LLAMA_8B = llama_config(128256, 4096, 14336, 32, 32, 8)
LLAMA_70B_IN_8_BLOCKS = llama_config(128256, 8192, 28672, 8, 64, 8)


def random_blocks(type_name: str, rows: int, columns: int, seed: int) -> Array:
    """With scales that give weights near 0.02, around zero."""
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    blocks = np.random.default_rng(seed).integers(256, size=(rows * columns // size, block_bytes), dtype=np.uint8)
    halves = blocks.view(np.float16)
    halves[:, -1 if type_name == "Q6_K" else 0] = 2.7e-4 if type_name == "Q8_0" else 6e-5
    if type_name in ("Q4_K", "Q5_K"):
        halves[:, 1] = 7.5 * 6e-5
    return blocks.reshape(rows, -1)


def write_random(config: dict[str, Any], type_name: str, path: Path) -> Path:
    settings, tensors = Llama.read_config(config, path)[0], []
    names = settings.tensor_map(in_gguf=True)
    for seed, (weight, shape) in enumerate(settings.graph().weight_shapes.items()):
        is_matrix = len(shape) == 2
        made = partial(random_blocks, type_name, *shape, seed) if is_matrix else partial(np.ones, shape, np.float32)
        tensors.append(PendingTensor(names.name(weight), type_name if is_matrix else "F32", shape, made))
    keys = {f"llama.{key}": value for key, value in settings.gguf_keys().items()}
    keys |= {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
    write_gguf(path, {key: typed(value) for key, value in keys.items()}, tensors)
    return path


def write_random_pair(family: type[Family], config: dict[str, Any], source: Path, file: Path) -> None:
    """Writes a random Q4_K file, and as its source the same weights in bfloat16. The head must be tied."""
    settings = family.read_config(config, file)[0]
    stacks = settings.tensor_map(in_gguf=True).stacks(
        {name: shape for name, shape in settings.graph().weight_shapes.items() if name != "logits"}
    )

    def made(seed: int, shape: tuple[int, ...], type_name: str) -> Array:
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        blocks = random_blocks("Q4_K", math.prod(shape[:-1]), shape[-1], seed)
        if type_name == "Q4_K":
            return blocks
        slabs = (unpack(slab, "Q4_K").bfloat16().view(torch.int16) for slab in torch.from_numpy(blocks).split(512))
        return torch.cat(list(slabs)).numpy()

    keys = {f"{family.architecture}.{key}": value for key, value in settings.gguf_keys().items()}
    keys |= {"general.architecture": family.architecture, "tokenizer.ggml.model": "none"}
    for path, type_name in ((source, "BF16"), (file, "Q4_K")):
        tensors = [
            PendingTensor(
                name, "F32" if x.holds_vectors else type_name, x.shape, partial(made, seed, x.shape, type_name)
            )
            for seed, (name, x) in enumerate(stacks.items())
        ]
        write_gguf(path, {key: typed(value) for key, value in keys.items()}, tensors)
