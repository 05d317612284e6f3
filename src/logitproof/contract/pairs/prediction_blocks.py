"""Gives a generated checkpoint a block for multi-token prediction (MTP), which transformers does not build."""

import re
from pathlib import Path

import safetensors.torch
import torch

from logitproof.formats.files import read_json_object, write_json


def add_prediction_block(folder: Path) -> None:
    """Adds the block under its publisher's names. Its weights are another block's, with the rows reversed."""
    config, tensors = (
        read_json_object(folder / "config.json"),
        safetensors.torch.load_file(folder / "model.safetensors"),
    )
    width, generator = config["hidden_size"], torch.Generator().manual_seed(0)
    shapes: dict[str, tuple[int, ...]]

    def copy(layer: int, prefix: str) -> None:
        for name, values in list(tensors.items()):
            if own := re.fullmatch(rf"(?:model|backbone)\.layers\.{layer}\.(.*)", name):
                tensors[prefix + own[1]] = values.flip(0)

    entry = {"enorm": (width,), "hnorm": (width,), "eh_proj": (width, 2 * width)}
    if is_qwen := config["model_type"].startswith("qwen3"):
        copy(config["layer_types"].index("full_attention"), "mtp.layers.0.")
        norms = dict.fromkeys(("mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"), (width,))
        shapes = {**norms, "mtp.fc": (width, 2 * width)}
    elif config["model_type"] == "nemotron_h":
        copy(config["layers_block_type"].index("full_attention"), "mtp.layers.0.")
        copy(config["layers_block_type"].index("moe"), "mtp.layers.1.")
        shapes = {f"mtp.layers.0.{name}": shape for name, shape in entry.items()}
        shapes["mtp.layers.1.final_layernorm"] = (width,)
    else:
        copy(config["num_hidden_layers"] - 1, prefix := f"model.layers.{config['num_hidden_layers']}.")
        tables = dict.fromkeys(("embed_tokens", "shared_head.head"), (config["vocab_size"], width))
        shapes = {prefix + name: shape for name, shape in {**entry, **tables, "shared_head.norm": (width,)}.items()}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = torch.randn(shape, generator=generator) / 8 + ("norm" in name)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    count = "mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers"
    write_json(folder / "config.json", config | {count: 1})
