"""Collects a model's steps, so that a layer can be written like its equations."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields

from logitproof.graph.graph import Extent, Graph, Part, PartKind
from logitproof.graph.operators import Add, Embed, LayerNorm, Linear, Norm, Pool, Pooling, Unembed
from logitproof.graph.step import Op, Shape, Step
from logitproof.graph.taps import TOKENS, tap_name

Tap = str


class Builder:
    def __init__(self, extent: Extent, biased: Collection[str], pooling: Pooling | None = None) -> None:
        """`biased` holds the roles, or the single taps, that have a bias."""
        self.extent, self._biased, self._pooling = extent, biased, pooling
        self._layer: int | None = None
        self._steps: list[Step] = []
        self._shapes: dict[str, Shape] = {}
        self._parts: list[Part] = []
        self.widths = {TOKENS: 1}

    def blocks(self) -> Iterator[int]:
        """Yields each block's number. The steps that are added meanwhile belong to that block."""
        for layer in range(self.extent.layers):
            self._layer = layer
            yield layer
        self._layer = None

    def step(self, role: str, op: Op, *inputs: Tap, weights: Mapping[str, Shape] | None = None) -> Tap:
        """Adds a step and returns its tap. The keys of `weights` are suffixes to the tap's name."""
        tap = tap_name(self._layer, role)
        shapes = {tap + ending: shape for ending, shape in (weights or {}).items()}
        self._steps.append(step := Step(tap, op, inputs, tuple(shapes)))
        self._shapes |= shapes
        self.widths[tap] = op.width([self.widths[x] for x in inputs], [shapes[x] for x in step.unbiased_weights])
        return tap

    def bias(self, role: str, width: int) -> dict[str, Shape]:
        """Returns the `weights` entry for the role's bias, or nothing if the model has no such bias."""
        return {".bias": (width,)} if role in self._biased or tap_name(self._layer, role) in self._biased else {}

    def part(self, kind: PartKind | None, tap: Tap, count: int | None = None) -> Tap:
        """Marks a tap as one that can be ablated."""
        self._parts.append(Part(kind, tap, count))
        return tap

    def embed(self, scale: float = 1.0, learned_positions: bool = False, token_types: int = 0) -> Tap:
        extent = self.extent
        weights = {"": (extent.vocab_size, extent.width)}
        if learned_positions:
            weights[".positions"] = (extent.context_length, extent.width)
        if token_types:
            weights[".types"] = (token_types, extent.width)
        return self.step("embed", Embed(scale=scale), TOKENS, weights=weights)

    def linear(self, role: str, x: Tap, width: int) -> Tap:
        return self.step(role, Linear(), x, weights={"": (width, self.widths[x])} | self.bias(role, width))

    def norm(self, role: str, x: Tap, op: Norm, head_size: int | None = None) -> Tap:
        endings = ("", ".bias") if isinstance(op, LayerNorm) else ("",)
        return self.step(role, op, x, weights=dict.fromkeys(endings, (head_size or self.widths[x],)))

    def add(self, role: str, first: Tap, second: Tap, scale: float = 1.0) -> Tap:
        return self.step(role, Add(scale=scale), first, second)

    def finish(self, stream: Tap, norm: Norm | None, head: Unembed | None = Unembed()) -> Graph:  # noqa: B008
        """Adds the final norm, the pooling and the output head, each if the model has one."""
        last = self.norm("final_norm", stream, norm) if norm else stream
        if self._pooling:
            self.step("pooled", Pool(kind=self._pooling), last)
        if head:
            self.step("logits", head, last, weights={"": (self.extent.vocab_size, self.extent.width)})
        sizes = {each.name: getattr(self.extent, each.name) for each in fields(Extent)}
        steps, parts = tuple(self._steps), tuple(self._parts)
        return Graph(**sizes, steps=steps, weight_shapes=self._shapes, widths=self.widths, parts=parts)
