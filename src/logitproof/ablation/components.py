"""The parts of a model that can be ablated, and their names."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

from logitproof.errors import InputError
from logitproof.graph.graph import Graph, PartKind

KINDS = ("layer", *get_args(PartKind))

PLURALS = {kind: f"{kind}s" for kind in KINDS} | {"conv": "convolutions", "shared": "shared experts"}
_NAME = re.compile(r"blk\.(\d{1,9})(?:\.(attn|ffn|conv|shared)|\.(head|expert)\.(\d{1,9}))?", re.ASCII)


@dataclass(frozen=True)
class Site:
    """What one edit replaces: a whole tap, or one head's or one expert's share of it."""

    tap: str
    index: int = 0


@dataclass(frozen=True)
class Component:
    name: str
    kind: str
    """One of `KINDS`, or `joint` for several at once."""
    sites: tuple[Site, ...]
    layer: int = 0
    first_sublayer: int = 0
    """These two are of its first site."""


def require_known(wanted: list[str]) -> list[str]:
    """All that can be said without the model. The order and repeats of `wanted` mean nothing, and are dropped."""
    items = {item.strip() for item in wanted} - {""}
    for name in (part.strip() for item in sorted(items - set(KINDS)) for part in item.split("+")):
        if not _NAME.fullmatch(name):
            raise InputError(f"unknown component {name!r}; choose among {', '.join(KINDS)}, or name one: blk.3.head.2")
    if not items:
        raise InputError("no component was named")
    return sorted(items)


def select_components(graph: Graph, wanted: Sequence[str]) -> list[Component]:
    """`wanted` holds kinds and names; `+` joins names. The result is in the order of computation."""
    known, components = _all_components(graph), dict[str, Component]()
    for item in require_known(list(wanted)):
        if item in KINDS:
            components |= {name: each for name, each in known.items() if each.kind == item}
        else:
            named = _joined([_named(graph, known, part.strip()) for part in item.split("+")])
            components[named.name] = named
    if not components:
        absent = " and no ".join(PLURALS[kind] for kind in require_known(list(wanted)))
        raise InputError(f"nothing to ablate: the model has no {absent}")
    order = (*KINDS, "joint")
    return sorted(
        components.values(), key=lambda each: (each.first_sublayer, order.index(each.kind), each.sites[0].index)
    )


def _all_components(graph: Graph) -> dict[str, Component]:
    sublayers = {step.tap: number for number, steps in enumerate(graph.sublayers) for step in steps}
    components: dict[str, Component] = {}
    for part in graph.parts:
        block = f"blk.{(layer := graph.stage_of(part.tap))}"
        for index in range(part.count or 1):
            name = f"{block}.{part.kind}" + f".{index}" * (part.count is not None)
            component = Component(name, part.kind or "layer", (Site(part.tap, index),), layer, sublayers[part.tap])
            components |= {name: component} if part.kind else {}
        if part.kind in ("attn", "ffn", None):
            earlier = [components[block]] if block in components else []
            components[block] = replace(_joined([*earlier, component]), name=block, kind="layer")
    return components


def _named(graph: Graph, known: dict[str, Component], name: str) -> Component:
    if found := known.get(plain := re.sub(r"\.0+(?=\d)", ".", name)):
        return replace(found, name=name)
    block = ".".join(plain.split(".")[:2])
    counts = Counter(each.kind for each in known.values() if each.name.startswith(f"{block}."))
    inside = f", and {block} has {counts['head']} heads and {counts['expert']} experts" * (block in known)
    raise InputError(f"there is no {name}: the model has {graph.layers} blocks{inside}, each counted from 0")


def _joined(parts: Sequence[Component]) -> Component:
    if len(parts) == 1:
        return parts[0]
    sites = tuple(dict.fromkeys(site for part in parts for site in part.sites))
    first = min(parts, key=lambda part: part.first_sublayer)
    return replace(first, name="+".join(part.name for part in parts), kind="joint", sites=sites)
