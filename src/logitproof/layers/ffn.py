"""Feed-forward networks: a plain one, a gated one, and experts."""

from logitproof.graph.builder import Builder, Tap
from logitproof.graph.operators import Activate, ExpertProduct, ExpertSum, Function, Linear, Route


def plain_ffn(g: Builder, x: Tap, units: int, function: Function) -> Tap:
    """Gives the activations, before the down projection."""
    return g.step("act", Activate(function=function), g.linear("up", x, units))


def gated_ffn(g: Builder, x: Tap, units: int, function: Function, prefix: str = "") -> Tap:
    """Gives the activations, before the down projection."""
    gate, up = g.linear(f"{prefix}gate", x, units), g.linear(f"{prefix}up", x, units)
    return g.step(f"{prefix}act", Activate(function=function), gate, up)


def experts(g: Builder, role: str, x: Tap, count: int, units: int, function: Function, route: Route) -> Tap:
    """Gives the sum of the chosen experts' outputs."""
    width = g.widths[x]
    inward, outward = ({f".{each}": shape for each in range(count)} for shape in ((units, width), (width, units)))
    router = g.step("router", Linear(), x, weights={"": (count, width)})
    routing = g.step("routing", route, router, weights=g.bias("routing", count))
    gate, up = (g.step(each, ExpertProduct(used=route.used), x, routing, weights=inward) for each in ("gate", "up"))
    act = g.part("expert", g.step("act", Activate(function=function), gate, up), count)
    return g.step(role, ExpertSum(used=route.used), act, routing, weights=outward)
