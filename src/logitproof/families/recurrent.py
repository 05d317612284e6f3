"""The GGUF keys of a recurrent layer, and what the families that use Mamba-2 share."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from logitproof.errors import VariantError
from logitproof.families.family import Places
from logitproof.families.gguf_keys import ArchitectureKeys
from logitproof.families.tensor_map import Place
from logitproof.families.transforms import LogarithmOfSize
from logitproof.formats.gguf_writer import Plain
from logitproof.layers.recurrent import Recurrent

# transformers writes infinity in one of three ways.
_NO_LIMIT = (math.inf, 1e308, {"__float__": "Infinity"})


def read_recurrent(keys: ArchitectureKeys) -> Recurrent:
    heads, width = keys.count("ssm.time_step_rank"), keys.size("ssm.inner_size")
    if width % heads:
        raise keys.error("ssm.inner_size", f"{width} does not divide among {heads} heads")
    layer = Recurrent(
        heads=heads,
        value_size=width // heads,
        key_heads=keys.count("ssm.group_count"),
        key_size=keys.count("ssm.state_size"),
        convolution_length=keys.count("ssm.conv_kernel"),
    )
    if layer.problem:
        raise keys.error("ssm.group_count", layer.problem)
    return layer


def recurrent_keys(layer: Recurrent) -> dict[str, Plain]:
    return {
        "ssm.conv_kernel": layer.convolution_length,
        "ssm.state_size": layer.key_size,
        "ssm.group_count": layer.key_heads,
        "ssm.time_step_rank": layer.heads,
        "ssm.inner_size": layer.value_width,
    }


def require_unlimited_time_step(values: Mapping[str, Any], path: Path) -> None:
    if values.get("time_step_limit") not in (None, *([0, limit] for limit in _NO_LIMIT)):
        raise VariantError(f"{path}: a time_step_limit has no native reference")


def kernel_place(module: str, layer: Recurrent) -> Place:
    return Place(f"{module}.conv1d", shape=(layer.channels, 1, layer.convolution_length))


def mamba_places(module: str, layer: Recurrent) -> Places:
    by_head, by_group = (layer.heads, 1), (layer.key_heads, layer.value_width // layer.key_heads)
    rate = Place(f"{module}.A_log", LogarithmOfSize(), suffix=False)
    return {
        **dict.fromkeys(("scan_gate", "conv_in", "step_logit"), (f"{module}.in_proj", "ssm_in")),
        "conv": (kernel_place(module, layer), Place("ssm_conv1d", float32=True)),
        "scan": (rate, Place("ssm_a", shape=by_head, suffix=False)),
        "scan.skip": (Place(f"{module}.D", suffix=False), Place("ssm_d", shape=by_head, suffix=False)),
        "scan.bias": (Place(f"{module}.dt_bias", suffix=False), "ssm_dt"),
        "context": (f"{module}.norm", Place("ssm_norm", shape=by_group)),
        "attn_out": (f"{module}.out_proj", "ssm_out"),
    }
