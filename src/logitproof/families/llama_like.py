"""What Llama's close kin share: optional biases, windows in some blocks, and a config for running a GGUF."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from logitproof.families import gguf_keys as gguf
from logitproof.families.decoder import Decoder
from logitproof.families.experts import EXPERT_SCALE, GATING, GATINGS, GROUPS, GROUPS_USED
from logitproof.families.limits import Count, Positive
from logitproof.families.rope_config import GLOBAL, LOCAL, head_rope, rope_parameters
from logitproof.families.settings import fixed, key
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.rope import Rope
from logitproof.graph.taps import role_of

_FFN_ROLES = {"gate", "up", "ffn_out"}
_LOCAL_THETA = "rope_local_base_freq"


def _config_local_layers(model: "LlamaLike") -> frozenset[int]:
    listed = None if model.layer_types is None else model.layers_of_type(model.layer_types, LOCAL)
    if not (model.use_sliding_window and model.window):
        return frozenset()
    return model.unlisted_local_layers() if listed is None else listed


def _periodic_local_layers(model: "LlamaLike") -> frozenset[int]:
    return model.all_but_every(model.local_period) if model.window else frozenset()


def _read_pattern(model: "LlamaLike") -> frozenset[int]:
    if (local := model.keys.flagged_blocks(gguf.PATTERN)) is None:
        local = model.all_but_every(model.keys.get(gguf.PATTERN, int, absent=model.local_period))
    return local if model.window else frozenset()


def _write_pattern(model: "LlamaLike") -> list[bool] | None:
    is_usual = not model.local_layers or model.local_layers == _periodic_local_layers(model)
    return None if is_usual else model.flags(model.local_layers)


def _config_local_rope(model: "LlamaLike") -> Rope | None:
    if _LOCAL_THETA not in model.config.values:
        return None
    rope = head_rope(
        model.config, model.nested_rope(LOCAL), model.head_size, rope_theta=model.config.values[_LOCAL_THETA]
    )
    return rope if model.local_layers else None


def _gguf_local_rope(model: "LlamaLike") -> Rope | None:
    if not model.local_layers or (model.scales_local_rope and not model.local_base):
        return None
    rope = model.rope if model.scales_local_rope else replace(model.rope.unscaled(), magnitude=1.0)
    return rope.with_base(model.local_base or rope.base)


class LlamaLike(Decoder):
    """The settings of windows have no keys here. A family names those that it has, with `override` or `config_key`."""

    local_period: ClassVar[int] = 0
    """Unless a key says otherwise, each block whose number is a multiple of this has no window, counting from 1."""
    scales_local_rope: ClassVar[bool] = True
    """If this is set, llama.cpp applies the RoPE scaling in the blocks with a window too."""
    writes_config: ClassVar[bool] = False
    """If this is set, `config_values` can state all of the family's settings."""

    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = True
    max_window_layers: int = 0
    sliding_window_pattern: Count | None = None
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    window = key(default=None, zero=None, write=lambda model: model.window if model.local_layers else None)
    local_layers: frozenset[int] = key(
        _config_local_layers, absent=_periodic_local_layers, read=_read_pattern, write=_write_pattern
    )
    """These blocks have the window."""
    local_base: Positive | None = key(zero=None, write=lambda model: model.local_rope and model.local_rope.base)
    local_rope: Rope | None = key(_config_local_rope, absent=_gguf_local_rope)
    local_head_size: int = fixed(f"{gguf.KEY_LENGTH}_swa", lambda model: model.head_size, written=False)
    local_value_size: int = fixed(f"{gguf.VALUE_LENGTH}_swa", lambda model: model.head_size, written=False)
    local_rotated_size: int = fixed(f"{gguf.ROTATED}_swa", lambda model: model.rope.size, written=False)

    def unlisted_local_layers(self) -> frozenset[int]:
        """Returns the blocks that have the window where the config has no `layer_types`."""
        periodic = self.all_but_every(self.sliding_window_pattern or self.local_period)
        return frozenset(layer for layer in periodic if layer >= self.max_window_layers)

    def nested_rope(self, kind: str) -> dict[str, Any]:
        """Returns the RoPE parameters of one type of block. The older `rope_scaling` reaches only the global ones."""
        older, newer = (self.config.values[name] or {} for name in ("rope_scaling", "rope_parameters"))
        try:
            return (newer.get(kind) or {}) | (older if kind == GLOBAL else {})
        except (AttributeError, TypeError) as error:
            raise self.config.error("rope_parameters and rope_scaling must be objects") from error

    def config_rope(self) -> Rope:
        if _LOCAL_THETA in self.config.values:
            return head_rope(self.config, self.nested_rope(GLOBAL), self.head_size)
        return super().config_rope()

    def config_biases(self) -> set[str]:
        biased = super().config_biases()
        if self.attention_bias:
            biased |= {"q", "k", "v", "attn_proj" if "attn_proj" in self.block else "attn_out"}
        return biased | _FFN_ROLES if self.mlp_bias else biased

    def window_in(self, layer: int) -> int | None:
        return self.window if layer in self.local_layers else None

    def rope_in(self, layer: int) -> Rope:
        return self.local_rope if self.local_rope and layer in self.local_layers else super().rope_in(layer)

    def implied_keys(self) -> dict[str, Plain]:
        usual = {GATING: GATINGS["softmax"], EXPERT_SCALE: 1.0, GROUPS: 1, GROUPS_USED: 1, gguf.EXPERT_NORM: False}
        repeated = {"attention.head_dim": self.head_size, gguf.SCALE: self.attention_scale}
        return {**usual, **self.gguf_keys(), **repeated}

    @classmethod
    def config_values(cls, model: "LlamaLike") -> dict[str, Any] | None:
        if not cls.writes_config:
            return None
        declared = {
            each.hf: getattr(model, name) for name, each in cls.declarations.items() if isinstance(each.hf, str)
        }
        biased, window = set(map(role_of, model.biased)), model.window if model.local_layers else None
        ropes = {GLOBAL: model.rope, LOCAL: model.local_rope or model.rope}
        nested = {kind: rope_parameters(rope, model.context_length) for kind, rope in ropes.items()}
        read = cls.config_defaults()
        derived = {
            "original_max_position_embeddings": model.rope.long_after or model.context_length,
            "rope_parameters": nested if _LOCAL_THETA in read else nested[GLOBAL],
            "attention_bias": bool(biased - _FFN_ROLES),
            "mlp_bias": bool(biased & _FFN_ROLES),
            "query_pre_attn_scalar": round(model.attention_scale**-2),
            "use_sliding_window": bool(window),
            # Gemma builds a windowed mask even where no block uses it.
            "sliding_window": window or (model.context_length if cls.local_period else None),
            "layer_types": [LOCAL if layer in model.local_layers else GLOBAL for layer in range(model.layers)],
        }
        return {"model_type": cls.model_type, **declared, **{name: derived[name] for name in derived if name in read}}
