"""A family whose block is Llama's, with a few traits changed."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gguf import ExpertGatingFuncType

from logitproof.families.decoder.config import config_values, read_config
from logitproof.families.decoder.gguf import gguf_keys, read_keys
from logitproof.families.decoder.settings import Decoder
from logitproof.families.decoder.traits import Traits
from logitproof.families.experts import EXPERT_SCALE, GATING, read_experts
from logitproof.families.family import Family, GGUFValues, Places
from logitproof.families.gguf_keys import EXPERT_NORM, EXPERT_WIDTH, SCALE, ArchitectureKeys
from logitproof.families.places import OUTSIDE, PREDICTION, with_paired_neighbours
from logitproof.families.rope_keys import rope_values
from logitproof.families.tensor_map import transformed
from logitproof.families.transforms import Shift
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.builder import Builder, Tap
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Unembed
from logitproof.graph.rope import single
from logitproof.layers.attention import attention
from logitproof.layers.ffn import Experts, experts, ffn
from logitproof.layers.residual import SublayerKind, project, write


@dataclass(frozen=True, kw_only=True)
class DecoderFamily(Traits, Family[Decoder]):
    """A family with settings or layers of its own extends the methods that concern them."""

    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[Decoder, tuple[str, ...]]:
        return read_config(self, values, path)

    def config_values(self, settings: Decoder) -> dict[str, Any] | None:
        return None if self.own_keys else config_values(self, settings) | {"model_type": self.model_type}

    def read_keys(self, keys: ArchitectureKeys) -> Decoder:
        settings = read_keys(self, keys, self.ignored_keys)
        if self.has_experts:
            return replace(settings, experts=self.read_experts(keys, settings))
        keys.require_no_experts()
        return settings

    def read_experts(self, keys: ArchitectureKeys, settings: Decoder) -> Experts:
        # Where the FFN's width is not the experts', llama.cpp takes it to be that of all that a token uses.
        used = keys.count("expert_used_count") if "moe_intermediate_size" in self.defaults else 1
        units = keys.optional_size(EXPERT_WIDTH) or settings.ffn_width // used
        return read_experts(keys, units, normalized=keys.flag(EXPERT_NORM, True))

    def gguf_values(self, settings: Decoder) -> GGUFValues:
        keys, tables = rope_values(settings.rope)
        keys = gguf_keys(self, settings, keys) | self.own_gguf_keys(settings)
        return keys, {name: each for name, each in tables.items() if name in self.rope_tables}

    def own_gguf_keys(self, settings: Decoder) -> dict[str, Plain]:
        return {EXPERT_NORM: settings.experts.route.normalized} if settings.experts else {}

    def implied_keys(self, settings: Decoder) -> dict[str, Plain]:
        usual: dict[str, Plain] = {GATING: int(ExpertGatingFuncType.SOFTMAX), EXPERT_SCALE: 1.0}
        usual |= {"expert_group_count": 1, "expert_group_used_count": 1}
        repeated: dict[str, Plain] = {"attention.head_dim": settings.head_size, SCALE: settings.attention_scale}
        return {EXPERT_NORM: False} | usual | self.gguf_values(settings)[0] | repeated

    def suits(self, tensors: Collection[str]) -> bool:
        return self.has_experts == any(".ffn_gate_inp." in name for name in tensors)

    def build(self, g: Builder, settings: Decoder) -> Graph:
        stream = g.embed(single(settings.width**0.5) if self.scales_embedding else settings.embed_scale)
        sublayers: dict[SublayerKind, Callable[..., Tap]] = {"attn": self.mix, "ffn": self.feed}
        for layer in g.blocks():
            for kind, sublayer in sublayers.items():
                x = g.norm(f"{kind}_norm", stream, settings.norm) if f"{kind}_norm" in self.block else stream
                stream = write(g, kind, stream, sublayer(g, x, settings, layer), settings.residual_scale)
        head = Unembed(cap=settings.logit_cap, scale=single(1 / settings.logit_divisor))
        return g.finish(stream, settings.norm, head)

    def mix(self, g: Builder, x: Tap, settings: Decoder, layer: int) -> Tap:
        """Gives the output of a block's first sublayer."""
        heads = attention(
            g,
            x,
            settings.scores_in(layer),
            settings.rope_in(layer),
            settings.norm if settings.head_norms else None,
            norms_span_heads=self.norms_span_heads,
            gated="attn_gate" in self.block,
            sinks="probs" in self.block,
        )
        return project(g, "attn", heads, settings.norm if "attn_proj" in self.block else None)

    def feed(self, g: Builder, x: Tap, settings: Decoder, layer: int) -> Tap:
        """Gives the output of a block's second sublayer."""
        if routed := settings.experts_in(layer):
            return experts(g, x, routed, settings.activate)
        activations = ffn(g, x, settings.ffn_width, settings.activate)
        return project(g, "ffn", activations, settings.norm if "ffn_proj" in self.block else None)

    def block_places(self, settings: Decoder, layer: int) -> Places:
        """Before the changes that the traits call for."""
        return self.block

    def places(self, settings: Decoder, layer: int | None) -> Places:
        places = dict(OUTSIDE if layer is None else {**PREDICTION, **self.block_places(settings, layer)})
        for role, (source, stored) in places.items():
            if self.norm_offset and isinstance(source, str) and source.endswith("norm"):
                places[role] = transformed(source, Shift(-self.norm_offset)), stored
        return with_paired_neighbours(places, settings.heads, settings.kv_heads) if self.adjacent_rope else places
