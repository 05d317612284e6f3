"""A mixin for the families that have recurrent layers, and the places of Mamba-2's weights."""

import math
from typing import Any

from logitproof.families.family import Family
from logitproof.families.limits import Count, Size
from logitproof.families.places import Places
from logitproof.families.settings import config_key, key
from logitproof.families.tensor_map import Place
from logitproof.families.transforms import LogarithmOfSize
from logitproof.layers.recurrent import Recurrent

_INNER_SIZE, _KEY_HEADS = "ssm.inner_size", "ssm.group_count"
# transformers writes infinity in one of three ways.
_NO_LIMIT = (math.inf, 1e308, {"__float__": "Infinity"})


def _read_value_size(model: "WithRecurrence") -> int:
    if (width := int(model.keys.get(_INNER_SIZE, Size))) % model.recurrent_heads:
        raise model.keys.error(_INNER_SIZE, f"{width} does not divide among {model.recurrent_heads} heads")
    return width // model.recurrent_heads


class WithRecurrence(Family):
    """Declares the GGUF keys. Each family adds its own config keys with `override`."""

    convolution_length: Count = key(gguf="ssm.conv_kernel")
    state_size: Count = key(gguf="ssm.state_size")
    key_heads: Count = key(gguf=_KEY_HEADS)
    recurrent_heads: Count = key(gguf="ssm.time_step_rank")
    recurrent_value_size: Count = key(
        gguf=_INNER_SIZE, read=_read_value_size, write=lambda model: model.recurrent.value_width
    )
    length_epsilon: float = 0.0

    @property
    def recurrent(self) -> Recurrent:
        return Recurrent(
            heads=self.recurrent_heads,
            value_size=self.recurrent_value_size,
            key_heads=self.key_heads,
            key_size=self.state_size,
            convolution_length=self.convolution_length,
            length_epsilon=self.length_epsilon,
        )

    def check(self) -> None:
        super().check()
        self.refuse(self.recurrent.problem, _KEY_HEADS)

    def kernel_place(self, module: str) -> Place:
        return Place(f"{module}.conv1d", shape=(self.recurrent.channels, 1, self.convolution_length))


class WithMamba(WithRecurrence):
    time_step_limit: Any = config_key(None)

    def check(self) -> None:
        super().check()
        if self.time_step_limit not in (None, *([0, limit] for limit in _NO_LIMIT)):
            raise self.variant("time_step_limit is set")

    def mamba_places(self, module: str) -> Places:
        by_head, by_group = (self.recurrent_heads, 1), (self.key_heads, self.recurrent.value_width // self.key_heads)
        rate = Place(f"{module}.A_log", LogarithmOfSize(), suffix=False)
        return {
            **dict.fromkeys(("scan_gate", "conv_in", "step_logit"), (f"{module}.in_proj", "ssm_in")),
            "conv": (self.kernel_place(module), Place("ssm_conv1d", float32=True)),
            "scan": (rate, Place("ssm_a", shape=by_head, suffix=False)),
            "scan.skip": (Place(f"{module}.D", suffix=False), Place("ssm_d", shape=by_head, suffix=False)),
            "scan.bias": (Place(f"{module}.dt_bias", suffix=False), "ssm_dt"),
            "context": (f"{module}.norm", Place("ssm_norm", shape=by_group)),
            "attn_out": (f"{module}.out_proj", "ssm_out"),
        }
