"""A model's steps, and what can be read off them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self, TypeVar

from logitproof.graph.operators import Cache, Pool, Product, Routed, Scores
from logitproof.graph.step import Op, Shape, Step
from logitproof.graph.taps import EMBED_STAGE, TOKENS, layer_of, tap_of

OpKind = TypeVar("OpKind", bound=Op)
PartKind = Literal["attn", "head", "conv", "ffn", "expert", "shared"]


@dataclass(frozen=True, kw_only=True)
class Extent:
    """The sizes that a model of any family has."""

    vocab_size: int
    width: int
    layers: int
    context_length: int

    def token_problem(self, token_ids: Sequence[int], start: int = 0) -> str | None:
        """Says why the model cannot run these tokens, in words that follow a prompt's name. None if it can."""
        if len(token_ids) == 0:
            return "has no tokens"
        if (end := start + len(token_ids)) > self.context_length:
            return f"has {end} tokens, more than the model's context of {self.context_length}"
        for token in token_ids:
            if not 0 <= token < self.vocab_size:
                return f"has token {token}, outside the vocabulary of {self.vocab_size}"
        return None

    @property
    def stages(self) -> range:
        return range(EMBED_STAGE, self.layers + 1)

    def stage_of(self, tap: str) -> int:
        if (layer := layer_of(tap)) is not None:
            return layer
        return EMBED_STAGE if tap.startswith((TOKENS, "embed")) else self.layers

    def order_of(self, name: str) -> tuple[int, int]:
        """Sorts taps, and the weights that make them, in the order of computation."""
        return self.stage_of(tap_of(name)), 0


@dataclass(frozen=True)
class Part:
    """An ablation replaces this whole tap, or one of the `count` heads or experts in it."""

    kind: PartKind | None
    """None marks any other output of a block. It is replaced only when the whole block is ablated."""
    tap: str
    count: int | None = None


@dataclass(frozen=True, kw_only=True)
class Graph(Extent):
    steps: tuple[Step, ...]
    weight_shapes: Mapping[str, Shape]
    widths: Mapping[str, int]
    parts: tuple[Part, ...]

    def __getitem__(self, tap: str) -> Step:
        return self.steps[self._numbers[tap]]

    def __contains__(self, tap: str) -> bool:
        return tap in self._numbers

    def order_of(self, name: str) -> tuple[int, int]:
        return self.stage_of(tap := tap_of(name)), self._numbers.get(tap, len(self.steps))

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        """Returns the taps in the order of computation. KV caches are included only if `cached`."""
        return tuple(step.tap for step in self.steps if cached or not isinstance(step.op, Cache))

    def ops(self, kind: type[OpKind]) -> dict[str, OpKind]:
        return {step.tap: step.op for step in self.steps if isinstance(step.op, kind)}

    def with_ops(self, ops: Mapping[str, Op]) -> Self:
        return replace(self, steps=tuple(replace(step, op=ops.get(step.tap, step.op)) for step in self.steps))

    @property
    def output(self) -> str:
        """The last tap: the logits, or an encoder's pooled vector."""
        return self.steps[-1].tap

    @property
    def entering_stream(self) -> str:
        """The residual stream that the first block reads."""
        return self.by_stage[0][0].inputs[0]

    @property
    def streams(self) -> int:
        """The number of residual streams, which lie side by side in one row."""
        return self.widths[self.entering_stream] // self.width

    @property
    def outputs(self) -> tuple[str, ...]:
        """The taps that a caller gets. A decoder with pooling has both a pooled vector and logits."""
        return tuple(tap for tap in ("pooled", "logits") if tap in self)

    @cached_property
    def is_causal(self) -> bool:
        return all(op.causal for op in self.ops(Scores).values())

    @cached_property
    def window(self) -> int | None:
        """The sliding window of the first block that has one."""
        return next((op.window for op in self.ops(Scores).values() if op.window), None)

    def tap_shape(self, tap: str, tokens: int) -> Shape:
        op, width = self[tap].op, self.widths[tap]
        return (width, tokens, tokens) if op.per_head else (1 if isinstance(op, Pool) else tokens, width)

    def multiplications(self, steps: Sequence[Step]) -> int:
        """Counts the multiplications that the steps' matrices take for one token."""
        total = 0
        for step in steps:
            if isinstance(step.op, Product):
                rows, columns = self.weight_shapes[step.weights[0]]
                total += rows * columns * (step.op.used if isinstance(step.op, Routed) else len(step.unbiased_weights))
        return total

    @cached_property
    def by_stage(self) -> dict[int, list[Step]]:
        stages = defaultdict(list)
        for step in self.steps:
            stages[self.stage_of(step.tap)].append(step)
        return dict(stages)

    @cached_property
    def readers(self) -> dict[str, list[Step]]:
        readers: dict[str, list[Step]] = {tap: [] for tap in (TOKENS, *self._numbers)}
        for step in self.steps:
            for tap in step.inputs:
                readers[tap].append(step)
        return readers

    @cached_property
    def live_after(self) -> dict[str, frozenset[str]]:
        """Maps each tap to the values, made up to that step, that a later step still reads."""
        live, after = set[str](), {}
        for step in self.steps:
            live = {tap for tap in live if self.readers[tap][-1] is not step}
            if self.readers[step.tap]:
                live.add(step.tap)
            after[step.tap] = frozenset(live)
        return after

    @cached_property
    def sublayers(self) -> list[list[Step]]:
        """The blocks' steps, cut after each that makes a new residual stream."""
        sublayers: list[list[Step]] = [[]]
        for step in (step for layer in range(self.layers) for step in self.by_stage[layer]):
            sublayers[-1].append(step)
            if step.role.startswith("resid_"):
                sublayers.append([])
        return sublayers[:-1]

    @cached_property
    def carried_taps(self) -> list[str]:
        """The values that a sublayer reads from earlier ones besides the stream, such as keys that blocks share."""
        taps: dict[str, None] = {}
        for steps in self.sublayers:
            own = {steps[0].inputs[0], *(step.tap for step in steps)}
            taps |= dict.fromkeys(tap for step in steps for tap in step.inputs if tap not in own)
        return list(taps)

    def behind(self, tap: str, known: Collection[str]) -> list[Step]:
        """Returns the steps that compute the tap from the `known` values, in order."""
        found, pending = set(), [tap]
        while pending:
            found.add(current := pending.pop())
            pending += [each for each in self[current].inputs if not (each in known or each in found or each == TOKENS)]
        return [self[each] for each in sorted(found, key=self._numbers.__getitem__)]

    def idle_taps(self, tokens: int) -> set[str]:
        """Returns the taps of the indexers whose selection changes nothing within that many tokens."""
        needed = set(self.outputs)
        for step in (step for step in reversed(self.steps) if step.tap in needed):
            ignores_selection = isinstance(step.op, Scores) and not step.op.for_context(tokens).selected
            needed.update(step.inputs[:2] if ignores_selection else step.inputs)
        return self._numbers.keys() - needed

    def origins(self, tap: str) -> Iterator[Step]:
        """Yields the tap's step, then the step of its first input, and so on back to the embedding."""
        while tap in self:
            yield self[tap]
            tap = self[tap].inputs[0]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {step.tap: number for number, step in enumerate(self.steps)}
