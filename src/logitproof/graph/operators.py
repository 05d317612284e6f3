"""The settings of the common operators, and the wrong settings that engines are known to use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Literal, Self, get_args

from logitproof.graph.step import Copy, Mistake, Op, Shape, setting

Function = Literal["silu", "gelu_tanh", "gelu_erf", "relu2", "relu", "sigmoid"]
Gating = Literal["softmax", "sigmoid", "sqrt_softplus"]

Pooling = Literal["mean", "cls", "last"]

_FUNCTION_NAMES = {
    **{"silu": "SiLU", "gelu_tanh": "GELU in its tanh form", "gelu_erf": "GELU in its erf form"},
    **{"relu2": "squared ReLU", "relu": "ReLU", "sigmoid": "a sigmoid"},
}


@dataclass(frozen=True, kw_only=True)
class Embed(Op):
    """Looks up each token's row. It may add the position's row of `.positions`, and the first of `.types`."""

    scale: float = setting("tensor_scaled", "The embedding's scale", 1.0)

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        return weights[0][1]


class Lookup(Copy):
    """Looks up each token's experts in a table."""

    gives_numbers = True

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        return weights[0][1]


@dataclass(frozen=True, kw_only=True)
class Norm(Op):
    """Normalizes the whole row, or each head where the gain is that short. It may have no gain."""

    epsilon: float = setting("norm_epsilon", "The norm's epsilon")
    size: int | None = setting("gqa_mapping", "The number of elements that are normalized together", None)
    """It is set only where it differs from the length of the gain."""
    scale: float = setting("tensor_scaled", "The norm's scale", 1.0)

    def mistakes(self) -> Iterator[Mistake]:
        if self.size:
            claim = f"The engine normalizes the whole row together, and not each group of {self.size} elements."
            yield Mistake("gqa_mapping", claim, {"size": None})


class RmsNorm(Norm):
    pass


class LayerNorm(Norm):
    """Subtracts the mean before normalizing, and adds a bias afterwards."""


class Product(Op):
    """Multiplies its first input with matrices that have a row for each output."""

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        return weights[0][0]


class Linear(Product):
    """Multiplies by one matrix, and adds a bias if there is one."""


@dataclass(frozen=True, kw_only=True)
class Unembed(Linear):
    cap: float | None = setting("softcap", "The cap on the logits", None)
    scale: float = setting("tensor_scaled", "The scale of the logits", 1.0)

    def mistakes(self) -> Iterator[Mistake]:
        return _wrong_caps("logits", self.cap)


class HeadProduct(Product):
    """Multiplies each head by a matrix of its own."""

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        return len(weights) * weights[0][0]


@dataclass(frozen=True, kw_only=True)
class Add(Op):
    barely_rounds = True
    scale: float = setting("tensor_scaled", "The scale of what is added to the residual stream", 1.0)
    """Multiplies the second input."""

    def mistakes(self) -> Iterator[Mistake]:
        if self.scale != 1:
            claim = "The engine scales what it adds to the residual stream by {}."
            yield Mistake("tensor_scaled", claim, fitted="scale", guesses=(1, self.scale))


class Multiply(Op):
    barely_rounds = True


@dataclass(frozen=True, kw_only=True)
class Scale(Op):
    """Multiplies by a number, and by its weight if it has one: a vector, or a single number."""

    barely_rounds = True
    factor: float = setting("tensor_scaled", "The factor", 1.0)

    def mistakes(self) -> Iterator[Mistake]:
        if self.factor != 1:
            yield Mistake("tensor_scaled", "The engine scales by {}.", fitted="factor", guesses=(1, self.factor))


@dataclass(frozen=True, kw_only=True)
class Columns(Copy):
    """Picks some columns, or puts them in another order."""

    chosen: tuple[int, ...] = setting("gqa_mapping", "The source of column")

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        return len(self.chosen)


@dataclass(frozen=True, kw_only=True)
class Activate(Op):
    """Applies the function to its first input, and multiplies by the second where there is one."""

    function: Function = setting("activation", "The activation", shared=True)

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        return inputs[-1]

    def mistakes(self) -> Iterator[Mistake]:
        for function in get_args(Function):
            if function != self.function:
                yield Mistake(
                    "activation", f"The engine's activation is {_FUNCTION_NAMES[function]}.", {"function": function}
                )


@dataclass(frozen=True, kw_only=True)
class Gate(Activate):
    """Is an activation outside an FFN. Its function does not follow the config's `hidden_act`."""

    function: Function = setting("activation", "The gate's function")


@dataclass(frozen=True, kw_only=True)
class ClampedGlu(Activate):
    """Clamps the gate from above and the linear input from both sides, and then gates."""

    limit: float | None = setting("activation", "The activation's clamp", shared=True)
    sharpness: float = setting("activation", "The slope inside the activation", 1.0)
    """The result is `function(sharpness * gate) / sharpness * (up + offset)`."""
    offset: float = setting("activation", "What the activation adds to its linear input", 0.0)

    def mistakes(self) -> Iterator[Mistake]:
        yield Mistake("activation", "The engine does not clamp the activation's inputs.", {"limit": None})
        yield Mistake(
            "activation", "The engine clamps the activation's inputs at {}.", fitted="limit", guesses=(1, 3, 7, 10)
        )
        if (self.sharpness, self.offset) != (1, 0):
            plain = {"sharpness": 1.0, "offset": 0.0}
            yield Mistake("activation", "The engine's activation is a plain SwiGLU.", plain | {"limit": None})
            yield Mistake(
                "activation", "The engine's activation is a clamped SwiGLU with no slope and no offset.", plain
            )
            yield Mistake("activation", "The engine does not add 1 to the activation's linear input.", {"offset": 0.0})
            yield Mistake("activation", "The slope inside its activation is {}.", fitted="sharpness", guesses=(1,))
        yield from super().mistakes()


@dataclass(frozen=True, kw_only=True)
class JoinHeads(Copy):
    """Concatenates its inputs head by head."""

    heads: int = setting("gqa_mapping", "The number of heads")

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        return sum(inputs)


class Cache(Copy):
    """Is the KV cache. It returns the rows of all earlier calls, followed by this call's."""

    stateful = True


@dataclass(frozen=True, kw_only=True)
class Attend(Op):
    head_size: int = setting("gqa_mapping", "The size of a head")
    head_map: tuple[int, ...] = setting("gqa_mapping", "The key head of query head", shared=True)
    """Lists the key and value head that each query head reads."""

    def mistakes(self) -> Iterator[Mistake]:
        heads, kv_heads = range(len(self.head_map)), max(self.head_map) + 1
        maps = {tuple(head % kv_heads for head in heads): f"key head h mod {kv_heads}"}
        for group in range(1, len(heads) + 1):
            wrapped = tuple(head // group % kv_heads for head in heads)
            for head_map in (wrapped, tuple(min(head // group, kv_heads - 1) for head in heads)):
                maps.setdefault(head_map, f"a key head by groups of {group}")
        maps.setdefault(tuple(kv_heads - 1 - head for head in self.head_map), "the key heads in reverse order")
        for head_map, description in maps.items():
            if head_map != self.head_map:
                yield Mistake("gqa_mapping", f"The engine's query head h reads {description}.", {"head_map": head_map})


@dataclass(frozen=True, kw_only=True)
class Scores(Attend):
    """Takes queries, keys and perhaps an indexer's selection. A key that a query may not see gets minus infinity."""

    per_head = True
    scale: float = setting("attention_scale", "The attention scale")
    cap: float | None = setting("softcap", "The cap on the scores", None)
    causal: bool = setting("causal_mask", "The causal mask", True)
    window: int | None = setting("sliding_window", "The window", None)
    """A query sees this many keys, including its own."""
    selected: int | None = setting("sliding_window", "The number of keys that the indexer selects", None)
    """If it is None, the selection is ignored."""
    growth: float = setting("attention_scale", "The growth of the attention scale with the position", 0.0)
    growth_period: int = setting("attention_scale", "The period of the attention scale's growth", 1)
    """A query's scale is multiplied by `1 + growth * log(1 + position // growth_period)`."""

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        return len(self.head_map)

    def for_context(self, tokens: int) -> Self:
        window, selected = (None if (limit or 0) >= tokens else limit for limit in (self.window, self.selected))
        return replace(self, window=window, selected=selected)

    def mistakes(self) -> Iterator[Mistake]:
        scales = (self.scale, self.head_size**-0.5, 1 / self.head_size, 1)
        yield Mistake("attention_scale", "The engine scales the scores by {}.", fitted="scale", guesses=scales)
        if self.growth:
            yield Mistake(
                "attention_scale", "The engine does not scale the queries by their position.", {"growth": 0.0}
            )
        if self.selected:
            claim = "The engine ignores the indexer, and attends to every earlier token."
            yield Mistake("sliding_window", claim, {"selected": None})
        yield from _wrong_caps("scores", self.cap)
        yield from super().mistakes()


class Softmax(Op):
    """Turns scores into probabilities. An optional weight gives each head a sink: a score that has no value."""

    per_head = True


class WeightedSum(Attend):
    """Takes the probabilities and the values, and gives each head's weighted sum."""

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        return len(self.head_map) * self.head_size


@dataclass(frozen=True, kw_only=True)
class CausalConvolution(Op):
    """Each channel is a weighted sum of its own last few values. The state holds those that later tokens need."""

    stateful = True
    dilation: int = setting("position_offset", "The convolution's dilation", 1)
    """The kernel's elements are this many tokens apart."""

    def mistakes(self) -> Iterator[Mistake]:
        if self.dilation > 1:
            yield Mistake("position_offset", "The engine's convolution is not dilated.", {"dilation": 1})


@dataclass(frozen=True, kw_only=True)
class Routed(Op):
    used: int = setting("router", "The number of experts for each token", shared=True)


@dataclass(frozen=True, kw_only=True)
class Route(Routed):
    """Turns the router's logits into each expert's share, which is zero unless the expert is chosen.

    A bias changes which experts are chosen, but not their shares. A second input names the experts outright.
    """

    gating: Gating = setting("router", "The gating function", "softmax")
    normalized: bool = setting("router", "Normalizing the experts' shares", True)
    scale: float = setting("router", "The scale of the experts' shares", 1.0)
    groups: int = setting("router", "The number of expert groups", 1)
    groups_used: int = setting("router", "The number of expert groups for each token", 1)
    group_leaders: int = setting("router", "The number of experts that make a group's score", 2)

    def mistakes(self) -> Iterator[Mistake]:
        for gating, normalized in product(get_args(Gating), (True, False)):
            if (gating, normalized) != (self.gating, self.normalized):
                claim = (
                    f"The engine takes the experts' shares from a {gating}, {'' if normalized else 'not '}normalized."
                )
                yield Mistake("router", claim, {"gating": gating, "normalized": normalized})
        for used in sorted({1, self.used - 1, self.used + 1} - {0, self.used}):
            yield Mistake("router", f"The engine uses {used} experts for each token.", {"used": used}, reshapes=True)
        if self.groups > 1:
            yield Mistake("router", "The engine ignores the expert groups.", {"groups": 1, "groups_used": 1})
            claim = f"The engine scores a group of experts by its best {3 - self.group_leaders}."
            yield Mistake("router", claim, {"group_leaders": 3 - self.group_leaders})
        if self.scale != 1:
            yield Mistake(
                "router", "The engine scales the experts' shares by {}.", fitted="scale", guesses=(1, self.scale)
            )


class ExpertProduct(Routed, Product):
    """Takes rows and their routing, and gives each chosen expert's product, in the order of the experts' numbers."""

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        return self.used * weights[0][0]


class ExpertSum(Routed, Product):
    """Takes a row for each chosen expert and the routing, and sums the experts' products by their shares.

    A third input gives other shares for the same choice of experts.
    """


@dataclass(frozen=True, kw_only=True)
class Pool(Op):
    """Pools the tokens' rows into one, which is an embedding model's output."""

    kind: Pooling = field(compare=False)
    """It is not compared here, because the file leg compares it for every family, native or not."""

    def mistakes(self) -> Iterator[Mistake]:
        for kind in get_args(Pooling):
            yield Mistake("pooling", f"The engine pools the tokens' vectors by {kind}.", {"kind": kind})


def _wrong_caps(what: str, cap: float | None) -> Iterator[Mistake]:
    if cap:
        yield Mistake("softcap", f"The engine does not cap the {what}.", {"cap": None})
    yield Mistake("softcap", f"The engine caps the {what} at {{}}.", fitted="cap", guesses=(cap or 10, 3, 30, 50))
