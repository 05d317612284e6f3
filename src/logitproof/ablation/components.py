"""The parts of a model that can be ablated, and their names."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from logitproof.errors import InputError
from logitproof.graph.graph import Graph, PartKind
from logitproof.graph.operators import Linear
from logitproof.graph.outline import Outline

KINDS = ("layer", *get_args(PartKind), "neuron")

PLURALS = {kind: f"{kind}s" for kind in KINDS} | {"conv": "convolutions", "shared": "shared experts"}
_NAME = re.compile(r"blk\.(\d{1,9})(?:\.(attn|ffn|conv|shared)|\.(head|expert|neuron)\.(\d{1,9}))?", re.ASCII)


@dataclass(frozen=True)
class Site:
    """What one edit replaces: a whole tap, or one head's or one expert's share of it."""

    tap: str
    index: int = 0


class Neuron(Site):
    """One column of an FFN's activations."""


@dataclass(frozen=True)
class Component:
    name: str
    kind: str
    """One of `KINDS`, or `joint` for several at once."""
    sites: tuple[Site, ...]
    layer: int = 0
    first_sublayer: int = 0
    """These two say where its first site is."""


def require_known(wanted: list[str]) -> list[str]:
    """Checks the names as far as that is possible without the model. Returns them sorted and without repeats."""
    items = {item.strip() for item in wanted} - {""}
    for name in (part.strip() for item in sorted(items - set(KINDS)) for part in item.split("+")):
        if not _NAME.fullmatch(name):
            raise InputError(f"unknown component {name!r}; choose among {', '.join(KINDS)}, or name one: blk.3.head.2")
    if not items:
        raise InputError("no component was named")
    return sorted(items)


def select_components(graph: Graph | Outline, wanted: Sequence[str]) -> list[Component]:
    """`wanted` holds kinds and names; `+` joins names. Neurons are too many to list, so their kind adds none."""
    known, components = _all_components(graph), dict[str, Component]()
    for item in require_known(list(wanted)):
        if item in KINDS:
            components |= {name: each for name, each in known.items() if each.kind == item}
        else:
            named = joined([_named(graph, known, part.strip()) for part in item.split("+")])
            components[named.name] = named
    if not components and not ("neuron" in wanted and neuron_taps(graph)):
        absent = " and no ".join(PLURALS[kind] for kind in require_known(list(wanted)))
        raise InputError(f"nothing to ablate: the model has no {absent}")
    return in_order(components.values())


def in_order(components: Iterable[Component]) -> list[Component]:
    """Sorts the components in the order of computation."""
    order = (*KINDS, "joint")
    return sorted(components, key=lambda each: (each.first_sublayer, order.index(each.kind), each.sites[0].index))


def neuron_taps(graph: Graph | Outline) -> dict[str, int]:
    """Maps the activations of each dense FFN or shared expert to the number of their sublayer."""
    if isinstance(graph, Outline):
        return {}
    return {
        step.tap: number
        for number, steps in enumerate(graph.sublayers)
        for step in steps
        if step.role in ("act", "shared_act") and isinstance(graph.readers[step.tap][0].op, Linear)
    }


def neuron(graph: Graph, tap: str, sublayer: int, index: int) -> Component:
    layer = graph.stage_of(tap)
    return Component(f"blk.{layer}.neuron.{index}", "neuron", (Neuron(tap, index),), layer, sublayer)


def _all_components(graph: Graph | Outline) -> dict[str, Component]:
    if isinstance(graph, Outline):
        sublayers = {part.tap: number for number, part in enumerate(graph.parts)}
    else:
        sublayers = {step.tap: number for number, steps in enumerate(graph.sublayers) for step in steps}
    components: dict[str, Component] = {}
    for part in graph.parts:
        block = f"blk.{(layer := graph.stage_of(part.tap))}"
        for index in range(part.count or 1):
            name = f"{block}.{part.kind}" if part.count is None else f"{block}.{part.kind}.{index}"
            component = Component(name, part.kind or "layer", (Site(part.tap, index),), layer, sublayers[part.tap])
            if part.kind:
                # Two modules side by side, such as attention and a recurrent layer, make one sublayer.
                beside = [components[name]] if name in components else []
                components[name] = replace(joined([*beside, component]), name=name, kind=part.kind)
        if part.kind in ("attn", "ffn", None):
            earlier = [components[block]] if block in components else []
            components[block] = replace(joined([*earlier, component]), name=block, kind="layer")
    return components


def _named(graph: Graph | Outline, known: dict[str, Component], name: str) -> Component:
    if found := known.get(plain := re.sub(r"\.0+(?=\d)", ".", name)):
        return replace(found, name=name)
    block = ".".join(plain.split(".")[:2])
    if isinstance(graph, Outline):
        raise InputError(
            f"there is no {name}: the model has {graph.layers} blocks, counted from 0{_inside(known, block)}"
        )
    counts = Counter(each.kind for each in known.values() if each.name.startswith(f"{block}."))
    for tap, sublayer in ((tap, number) for tap, number in neuron_taps(graph).items() if tap.startswith(f"{block}.")):
        counts["neuron"] = graph.widths[tap]
        if ".neuron." in plain and (index := int(plain.rpartition(".")[2])) < graph.widths[tap]:
            return replace(neuron(graph, tap, sublayer, index), name=name)
    held = f"{counts['head']} heads, {counts['expert']} experts and {counts['neuron']} neurons"
    inside = f", and {block} has {held}" if block in known else ""
    raise InputError(f"there is no {name}: the model has {graph.layers} blocks{inside}, each counted from 0")


def _inside(known: dict[str, Component], block: str) -> str:
    kinds = [each.kind for each in known.values() if each.name.startswith(f"{block}.")]
    return f", and {block} has {' and '.join(kinds) or 'no sublayer of its own'}" if block in known else ""


def joined(parts: Sequence[Component]) -> Component:
    """Makes one component of several that are ablated together."""
    if len(parts) == 1:
        return parts[0]
    sites = tuple(dict.fromkeys(site for part in parts for site in part.sites))
    first = min(parts, key=lambda part: part.first_sublayer)
    return replace(first, name="+".join(part.name for part in parts), kind="joint", sites=sites)
