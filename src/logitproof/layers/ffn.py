"""Feed-forward networks: a plain one, a gated one, and experts."""

from dataclasses import dataclass

from logitproof.graph.builder import Builder, Tap
from logitproof.graph.operators import Activate, ExpertProduct, ExpertSum, Route, Scale
from logitproof.graph.step import Shape


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    units: int
    route: Route
    shared_units: int = 0
    """The width of the shared expert, which every token goes through."""
    dense_layers: int = 0
    """This many of the first blocks have an ordinary FFN instead."""

    @property
    def problem(self) -> str | None:
        route, size = self.route, self.count // self.route.groups
        if self.count % route.groups or (route.groups > 1 and size < route.group_leaders):
            return f"{self.count} experts do not make {route.groups} groups"
        if route.used > size * route.groups_used:
            return f"a token is to use {route.used} experts, but can choose among {size * route.groups_used}"
        return None


def ffn(g: Builder, x: Tap, units: int, activation: Activate, prefix: str = "", gated: bool = True) -> Tap:
    """Adds an FFN, and returns its activations before the down projection."""
    inward = [g.linear(prefix + role, x, units) for role in _inward_roles(gated)]
    return g.step(f"{prefix}act", activation, *inward)


def routing(g: Builder, x: Tap, layer: Experts, named: Tap | None = None) -> Tap:
    """Adds the router, and returns the experts' shares. If a table chooses the experts, `named` holds its choice."""
    logits = g.linear("router", x, layer.count)
    if named:
        return g.step("routing", layer.route, logits, named)
    return g.step("routing", layer.route, logits, weights=g.bias("routing", layer.count))


def routed_experts(
    g: Builder,
    role: str,
    x: Tap,
    chosen: Tap,
    layer: Experts,
    activation: Activate,
    gated: bool = True,
    scaled: bool = False,
) -> Tap:
    """Returns the weighted sum of the chosen experts' outputs. With `scaled`, each expert has a learned factor."""
    width, used = g.widths[x], layer.route.used

    def weights(role: str, shape: Shape) -> dict[str, Shape]:
        endings = {"": shape} | g.bias(role, shape[0])
        return {f".{each}{ending}": size for ending, size in endings.items() for each in range(layer.count)}

    inward = [
        g.step(each, ExpertProduct(used=used), x, chosen, weights=weights(each, (layer.units, width)))
        for each in _inward_roles(gated)
    ]
    act = g.part("expert", g.step("act", activation, *inward), layer.count)
    shares = [g.step("shares", Scale(), chosen, weights={"": (layer.count,)})] if scaled else []
    return g.step(role, ExpertSum(used=used), act, chosen, *shares, weights=weights(role, (width, layer.units)))


def shared_expert(g: Builder, x: Tap, units: int, activation: Activate, gated: bool = True) -> Tap:
    return g.part("shared", g.linear("shared_out", ffn(g, x, units, activation, "shared_", gated=gated), g.widths[x]))


def experts(g: Builder, x: Tap, layer: Experts, activation: Activate, named: Tap | None = None) -> Tap:
    """Adds a layer of experts. Returns the routed experts' output, plus the shared expert's if there is one."""
    role = "routed_out" if layer.shared_units else "ffn_out"
    routed = routed_experts(g, role, x, routing(g, x, layer, named), layer, activation)
    return (
        g.add("ffn_out", routed, shared_expert(g, x, layer.shared_units, activation)) if layer.shared_units else routed
    )


def _inward_roles(gated: bool) -> tuple[str, ...]:
    return ("gate", "up") if gated else ("up",)
