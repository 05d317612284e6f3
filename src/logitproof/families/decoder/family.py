"""A family whose block is Llama's, with a few traits changed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gguf import ExpertGatingFuncType

from logitproof.families.decoder.config import config_values, read_config
from logitproof.families.decoder.gguf import gguf_keys, read_keys
from logitproof.families.decoder.settings import Decoder, decoder_graph
from logitproof.families.decoder.traits import Traits
from logitproof.families.family import Family, GGUFValues, Places
from logitproof.families.gguf_keys import EXPERT_NORM, SCALE, ArchitectureKeys
from logitproof.families.places import OUTSIDE
from logitproof.families.rope_keys import rope_values
from logitproof.families.tensor_map import PairNeighbours, Place, Shift, Transform
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.builder import Builder
from logitproof.graph.graph import Graph
from logitproof.graph.rope import single


@dataclass(frozen=True, kw_only=True)
class DecoderFamily(Traits, Family[Decoder]):
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[Decoder, tuple[str, ...]]:
        return read_config(self, values, path)

    def config_values(self, settings: Decoder) -> dict[str, Any]:
        return config_values(self, settings) | {"model_type": self.model_type}

    def read_keys(self, keys: ArchitectureKeys) -> Decoder:
        return read_keys(self, keys, self.ignored_keys)

    def gguf_values(self, settings: Decoder) -> GGUFValues:
        keys, tables = rope_values(settings.rope)
        return gguf_keys(self, settings, keys), {
            name: each for name, each in tables.items() if name in self.rope_tables
        }

    def implied_keys(self, settings: Decoder) -> dict[str, Plain]:
        usual: dict[str, Plain] = {"expert_gating_func": int(ExpertGatingFuncType.SOFTMAX), "expert_weights_scale": 1.0}
        repeated: dict[str, Plain] = {"attention.head_dim": settings.head_size, SCALE: settings.attention_scale}
        return {EXPERT_NORM: False} | self.gguf_values(settings)[0] | usual | repeated

    def suits(self, tensors: Collection[str]) -> bool:
        return self.has_experts == any(".ffn_gate_inp." in name for name in tensors)

    def build(self, g: Builder, settings: Decoder) -> Graph:
        scale = single(settings.width**0.5) if self.scales_embedding else 1.0
        return decoder_graph(
            g, settings, scale, head_norms="q_norm" in self.block, post_norms="attn_proj" in self.block
        )

    def places(self, settings: Decoder, layer: int | None) -> Places:
        places = dict(OUTSIDE if layer is None else self.block)
        for role, (source, stored) in places.items():
            if self.norm_offset and str(source).endswith("norm"):
                places[role] = _transformed(source, Shift(-self.norm_offset)), stored
            if self.adjacent_rope and role in ("q", "k"):
                heads = settings.heads if role == "q" else settings.kv_heads
                places[role] = source, _transformed(stored, PairNeighbours(heads))
        return places


def _transformed(place: str | Place, transform: Transform) -> Place:
    return replace(Place(place) if isinstance(place, str) else place, transform=transform)
