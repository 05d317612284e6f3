"""The parts of a model that can be ablated, and their names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from logitproof.errors import InputError
from logitproof.families.decoder.settings import Spec

KINDS = ("layer", "attn", "head", "ffn", "expert")
_NAME = re.compile(r"blk\.(\d{1,9})(?:\.(attn|ffn)|\.(head|expert)\.(\d{1,9}))?", re.ASCII)


@dataclass(frozen=True)
class Site:
    """What one edit replaces: a sublayer's output, a head's context, or an expert's activations."""

    layer: int
    kind: str
    index: int = 0

    @property
    def step(self) -> int:
        """Counts sublayers."""
        return 2 * self.layer + (self.kind in ("ffn", "expert"))


@dataclass(frozen=True)
class Component:
    name: str
    kind: str
    """One of `KINDS`, or `joint` for several at once."""
    sites: tuple[Site, ...]

    @property
    def first_step(self) -> int:
        return min((site.step for site in self.sites), default=0)


def require_known(wanted: list[str]) -> list[str]:
    """All that can be said without the model. The order and repeats of `wanted` mean nothing, and are dropped."""
    items = {item.strip() for item in wanted} - {""}
    for name in (part.strip() for item in sorted(items - set(KINDS)) for part in item.split("+")):
        if not _NAME.fullmatch(name):
            raise InputError(f"unknown component {name!r}; choose among {', '.join(KINDS)}, or name one: blk.3.head.2")
    if not items:
        raise InputError("no component was named")
    return sorted(items)


def select_components(spec: Spec, wanted: Sequence[str]) -> list[Component]:
    """`wanted` holds kinds and names; `+` joins names. The result is in the order of computation."""
    names = []
    for item in require_known(list(wanted)):
        names += _names_of_kind(spec, item) if item in KINDS else [item]
    if not names:
        raise InputError("nothing to ablate: the model has no experts")
    components = {each.name: each for each in (_component(spec, name) for name in names)}
    order = (*KINDS, "joint")
    return sorted(components.values(), key=lambda each: (each.first_step, order.index(each.kind), each.sites[0].index))


def _names_of_kind(spec: Spec, kind: str) -> list[str]:
    count = {"head": spec.heads, "expert": spec.experts}.get(kind)
    endings = [f".{kind}".removesuffix(".layer")] if count is None else [f".{kind}.{index}" for index in range(count)]
    return [f"blk.{layer}{ending}" for layer in range(spec.layers) for ending in endings]


def _component(spec: Spec, name: str) -> Component:
    if "+" in name:
        parts = [_component(spec, part.strip()) for part in name.split("+")]
        sites = dict.fromkeys(site for part in parts for site in part.sites)
        return Component("+".join(part.name for part in parts), "joint", tuple(sites))
    found = _NAME.fullmatch(name)
    assert found
    layer, kind, index = int(found[1]), found[2] or found[3] or "layer", int(found[4] or 0)
    if layer >= spec.layers or index >= {"head": spec.heads, "expert": spec.experts}.get(kind, 1):
        sizes = f"{spec.layers} blocks, {spec.heads} heads and {spec.experts} experts"
        raise InputError(f"there is no {name}: the model has {sizes}, each counted from 0")
    kinds = ("attn", "ffn") if kind == "layer" else (kind,)
    return Component(name, kind, tuple(Site(layer, each, index) for each in kinds))
