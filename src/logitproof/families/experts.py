"""The settings of a layer of experts, as `config.json` and GGUF state them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gguf import ExpertGatingFuncType
from pydantic import BaseModel, NonNegativeInt

from logitproof.families.config_keys import Count, Positive, Size, require_no_problem
from logitproof.families.gguf_keys import EXPERT_NORM, EXPERT_WIDTH, ArchitectureKeys
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.operators import Gating, Route
from logitproof.graph.rope import single
from logitproof.layers.ffn import Experts

GATING, SHARED_WIDTH = "expert_gating_func", "expert_shared_feed_forward_length"
SHARED_COUNT, DENSE_LAYERS, EXPERT_SCALE = "expert_shared_count", "leading_dense_block_count", "expert_weights_scale"
_GATINGS: dict[int, Gating] = {ExpertGatingFuncType.SOFTMAX: "softmax", ExpertGatingFuncType.SIGMOID: "sigmoid"}
# The pinned gguf package has no name for this one.
_GATINGS[4] = "sqrt_softplus"


class GroupedExpertsConfig(BaseModel):
    """The keys that DeepSeek-V3 brought, and that other families have taken over."""

    n_routed_experts: Count
    num_experts_per_tok: Count
    moe_intermediate_size: Size
    n_shared_experts: Count = 1
    first_k_dense_replace: NonNegativeInt = 0
    routed_scaling_factor: Positive = 1.0
    n_group: Count | None = 1
    topk_group: Count | None = 1
    norm_topk_prob: bool | None = True

    def experts(self, path: Path, gating: Gating = "sigmoid", group_leaders: int = 2) -> Experts:
        used, scale = self.num_experts_per_tok, single(self.routed_scaling_factor)
        route = Route(used=used, gating=gating, normalized=bool(self.norm_topk_prob), scale=scale)
        layer = Experts(
            count=self.n_routed_experts,
            units=self.moe_intermediate_size,
            route=_grouped(route, self.n_group or 1, self.topk_group or 1, group_leaders),
            shared_units=self.n_shared_experts * self.moe_intermediate_size,
            dense_layers=self.first_k_dense_replace,
        )
        require_no_problem(layer.problem, path)
        return layer


def read_experts(keys: ArchitectureKeys, units: int, **routing: Any) -> Experts:
    """Reads what llama.cpp reads for every architecture. `routing` holds the router's other settings."""
    count = keys.count("expert_count")
    route = Route(used=keys.size("expert_used_count", limit=count), **routing)
    groups = keys.optional_size("expert_group_count") or 1
    used = keys.size("expert_group_used_count") if groups > 1 else keys.optional_size("expert_group_used_count") or 1
    layer = Experts(count=count, units=units, route=_grouped(route, groups, used, leaders=2))
    if layer.problem:
        raise keys.error("expert_used_count", layer.problem)
    return layer


def read_grouped_experts(keys: ArchitectureKeys, usual_gating: Gating) -> Experts:
    """The GGUF side of `GroupedExpertsConfig`."""
    units = keys.size(EXPERT_WIDTH)
    layer = read_experts(keys, units, gating=read_gating(keys, usual_gating), **read_shares(keys))
    shared, dense = keys.optional_size(SHARED_COUNT), keys.optional_size(DENSE_LAYERS)
    if not shared:
        raise keys.variant("there is no shared expert")
    return replace(layer, shared_units=shared * units, dense_layers=dense or 0)


def read_gating(keys: ArchitectureKeys, usual: Gating) -> Gating:
    keys.require(GATING, 0, *_GATINGS)
    return _GATINGS.get(keys.optional_size(GATING) or 0, usual)


def read_shares(keys: ArchitectureKeys) -> dict[str, Any]:
    return {"normalized": keys.flag(EXPERT_NORM, False), "scale": keys.optional_real(EXPERT_SCALE) or 1.0}


def expert_keys(layer: Experts) -> dict[str, Plain]:
    return {"expert_count": layer.count, "expert_used_count": layer.route.used, EXPERT_WIDTH: layer.units}


def router_keys(route: Route) -> dict[str, Plain]:
    return {
        "expert_group_count": route.groups,
        "expert_group_used_count": route.groups_used,
        GATING: next(int(number) for number, name in _GATINGS.items() if name == route.gating),
        EXPERT_SCALE: route.scale,
        EXPERT_NORM: route.normalized,
    }


def grouped_expert_keys(layer: Experts) -> dict[str, Plain]:
    counts = {DENSE_LAYERS: layer.dense_layers, SHARED_COUNT: layer.shared_units // layer.units}
    return expert_keys(layer) | router_keys(layer.route) | counts


def _grouped(route: Route, groups: int, used: int, leaders: int) -> Route:
    """Groups change nothing if all of them are used."""
    return route if used >= groups else replace(route, groups=groups, groups_used=used, group_leaders=leaders)
