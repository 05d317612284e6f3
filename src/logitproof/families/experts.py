"""Mixins for the families that have experts."""

from dataclasses import replace
from functools import partial
from typing import ClassVar

from gguf import ExpertGatingFuncType

from logitproof.families.family import Family
from logitproof.families.gguf_keys import EXPERT_COUNT, EXPERT_NORM, EXPERTS_USED
from logitproof.families.limits import Count, Positive, Size, SizeOrZero
from logitproof.families.places import Places, expert_places, shared_expert_places
from logitproof.families.settings import key, override
from logitproof.graph.operators import Gating, Route
from logitproof.layers.ffn import Experts

EXPERT_WIDTH, SHARED_WIDTH = "expert_feed_forward_length", "expert_shared_feed_forward_length"
SHARED_COUNT, DENSE_LAYERS = "expert_shared_count", "leading_dense_block_count"
GATING, EXPERT_SCALE = "expert_gating_func", "expert_weights_scale"
GROUPS, GROUPS_USED = "expert_group_count", "expert_group_used_count"
# The pinned gguf package has no name for the last.
GATINGS: dict[Gating, int] = {
    "softmax": int(ExpertGatingFuncType.SOFTMAX),
    "sigmoid": int(ExpertGatingFuncType.SIGMOID),
    "sqrt_softplus": 4,
}

expert_key = partial(key, when=lambda model: model.has_experts)
"""Declares a setting that only a model with experts has."""


def counts_experts(model: Family) -> bool:
    """Says whether a GGUF has experts, in an architecture that may have none."""
    return bool(model.keys.get(EXPERT_COUNT, Size, zero=0))


def width_per_used_expert(model: "WithExperts") -> int:
    """Where a file has no width for its experts, llama.cpp may take the FFN's as that of all that a token uses."""
    return model.ffn_width // model.experts_used


def _read_groups_used(model: "WithExperts") -> int:
    return int(model.keys.get(GROUPS_USED, Size) if model.groups > 1 else model.keys.get(GROUPS_USED, Size, zero=1))


def _read_gating(model: "WithExperts") -> Gating:
    stated = model.keys.require(GATING, 0, *GATINGS.values())
    return next((name for name, number in GATINGS.items() if number == stated), model.usual_gating)


def _read_shared_count(model: Family) -> int:
    if not (count := int(model.keys.get(SHARED_COUNT, Size, zero=0))):
        raise model.variant("there is no shared expert")
    return count


class WithExperts(Family):
    """Declares the keys that llama.cpp reads for all experts. A family gives the other settings keys as it needs."""

    expert_block: ClassVar[Places] = expert_places("ffn_out")
    """A block with experts has these places as well."""

    has_experts: bool = True
    usual_gating: Gating = "softmax"
    """llama.cpp uses this where a file names no gating function."""
    expert_count: Count = expert_key("num_local_experts", EXPERT_COUNT)
    experts_used: Count = expert_key("num_experts_per_tok", EXPERTS_USED)
    expert_width: Size = expert_key("moe_intermediate_size", EXPERT_WIDTH)
    groups: Count = expert_key(gguf=GROUPS, default=1, null=1, zero=1, written=False)
    groups_used: Count = expert_key(gguf=GROUPS_USED, default=1, null=1, read=_read_groups_used, written=False)
    group_leaders: int = expert_key(default=2)
    gating: Gating = expert_key(
        default=lambda model: model.usual_gating, read=_read_gating, write=lambda model: GATINGS[model.gating]
    )
    expert_scale: Positive = expert_key(default=1.0, zero=1.0)
    normalized: bool = expert_key(default=True)
    dense_layers: SizeOrZero = expert_key(default=0, zero=0)
    shared_width: SizeOrZero = 0

    @property
    def experts(self) -> Experts:
        route = Route(used=self.experts_used, gating=self.gating, normalized=self.normalized, scale=self.expert_scale)
        # Groups change nothing if all of them are used.
        if self.groups_used < self.groups:
            route = replace(route, groups=self.groups, groups_used=self.groups_used, group_leaders=self.group_leaders)
        return Experts(count=self.expert_count, units=self.expert_width, route=route, shared_units=self.shared_width)

    def experts_in(self, layer: int) -> Experts | None:
        return self.experts if self.has_experts and layer >= self.dense_layers else None

    def check(self) -> None:
        super().check()
        if self.has_experts:
            self.refuse(self.experts.problem, EXPERTS_USED)

    def block_places(self, layer: int) -> Places:
        return {**super().block_places(layer), **(self.expert_block if self.experts_in(layer) else {})}


class GroupedExperts(WithExperts):
    """Declares the keys that DeepSeek-V3 brought, and that other families have taken over."""

    expert_block = {**expert_places("routed_out"), **shared_expert_places("mlp.shared_experts")}
    always_biased = ["routing"]
    usual_gating: Gating = "sigmoid"

    expert_count = override(hf="n_routed_experts")
    groups = override(hf="n_group", written=True, write=lambda model: model.experts.route.groups)
    groups_used = override(hf="topk_group", written=True, write=lambda model: model.experts.route.groups_used)
    gating = override(gguf=GATING)
    expert_scale = override(hf="routed_scaling_factor", gguf=EXPERT_SCALE)
    normalized = override(hf="norm_topk_prob", gguf=EXPERT_NORM, null=False, absent=False)
    dense_layers = override(hf="first_k_dense_replace", gguf=DENSE_LAYERS)
    shared_count: Count = expert_key("n_shared_experts", SHARED_COUNT, default=1, read=_read_shared_count)
    shared_width = expert_key(default=lambda model: model.shared_count * model.expert_width)
