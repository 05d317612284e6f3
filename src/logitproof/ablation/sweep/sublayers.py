"""A sublayer's output is a sum of parts: groups of heads, stretches of the FFN, or experts.

Only one part's weights are unpacked at a time, and every tile passes through them before the next are.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from logitproof.ablation.components import Site
from logitproof.ablation.sweep.matrices import Matrix, PackedWeight, padded, uses_onednn, vector
from logitproof.ablation.sweep.plan import QUERY_ROWS, Sizes
from logitproof.ablation.sweep.tile_pool import ForEach, in_turn
from logitproof.ablation.sweep.tiles import Pack, Tile, slices
from logitproof.formats.stored import Rows
from logitproof.graph import torch_ops as op
from logitproof.model.model import Model

Part = Callable[[Tile, Tensor, Tensor | None], Tensor]
"""Takes a tile, its normalized stream and the sum so far, if any. Returns the sum with its own share."""


class Editor(Protocol):
    def apply(self, site: Site, tile: Tile, values: Tensor, column: int = 0, rows: Tensor | None = None) -> None: ...


def embedded(model: Model, prompts: Sequence[Sequence[int]], slots: int, sizes: Sizes, place: torch.device) -> Pack:
    pack = Pack(list(map(len, prompts)), slots, model.spec.width, place, sizes.in_parts)
    token_ids = np.concatenate(prompts)
    # A few rows at a time, because the system maps far more of the file than each row.
    for rows in slices(len(token_ids), 16):
        pack.stream[0, rows] = PackedWeight(model.weights, "embed", place, token_ids[rows]).values()
    pack.stream[0] *= model.spec.embed_scale
    return pack


def sublayer_at(model: Model, step: int, sizes: Sizes, place: torch.device, edits: Editor) -> "Sublayer":
    kind = (Attention, Experts if model.spec.experts else FeedForward)[step % 2]
    return kind(model, step // 2, sizes, place, edits)


def normalized(x: Tensor, gain: Tensor | None, epsilon: float, out: Tensor | None = None) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    # The last term turns a square that overflowed into NaN, where it would give a quiet zero.
    scale = length.square().div_(x.shape[-1]).add_(epsilon).rsqrt_().add_(length * 0)
    return torch.mul(x, scale, out=out).mul_(gain)


class Sublayer(ABC):
    kind: ClassVar[str]

    def __init__(self, model: Model, layer: int, sizes: Sizes, place: torch.device, edits: Editor) -> None:
        self._spec, self._weights, self._layer = model.spec, model.weights, layer
        self._sizes, self._place, self._edits = sizes, place, edits
        self._last = f"{self.kind}_proj" if model.spec.post_norms else f"{self.kind}_out"
        self._gain, self._bias = self._vector(f"{self.kind}_norm"), self._vector(f"{self._last}.bias")
        self._output_gain = self._vector(f"{self.kind}_out") if model.spec.post_norms else None

    def run(self, tiles: Sequence[Tile], for_each: ForEach = in_turn) -> None:
        if not self._sizes.in_parts:
            (whole,) = self._parts(tiles)
            for_each(partial(self._run_whole, whole), tiles)
            return
        for tile in tiles:
            normalized(tile.stream, self._gain, self._spec.norm_epsilon, out=tile.spare(0))
            tile.spare(1).zero_()
        for part in self._parts(tiles):
            for_each(partial(self._run_part, part), tiles)
            del part
        for tile in tiles:
            self._finish(tile, self._sum(tile))

    @abstractmethod
    def _parts(self, tiles: Sequence[Tile]) -> Iterator[Part]: ...

    def _run_whole(self, whole: Part, tile: Tile) -> None:
        self._finish(tile, whole(tile, normalized(tile.stream, self._gain, self._spec.norm_epsilon), None))

    def _run_part(self, part: Part, tile: Tile) -> None:
        part(tile, tile.spare(0), self._sum(tile))

    def _sum(self, tile: Tile) -> Tensor:
        """It lies by column where products add into it, as they are then faster."""
        total = tile.spare(1)
        by_row = uses_onednn(total) or isinstance(self, Experts)
        return total if by_row else total.view(total.shape[::-1]).T

    def _finish(self, tile: Tile, output: Tensor) -> None:
        if self._bias is not None:
            output += self._bias
        if self._output_gain is not None:
            normalized(output, self._output_gain, self._spec.norm_epsilon, out=output)
        self._edits.apply(Site(self._layer, self.kind), tile, output)
        tile.stream.add_(output)

    def _resting(self, role: str, rows: Rows = slice(None)) -> PackedWeight:
        return PackedWeight(self._weights, f"blk.{self._layer}.{role}", self._place, rows)

    def _vector(self, role: str) -> Tensor | None:
        return vector(self._weights, f"blk.{self._layer}.{role}", self._place)

    def _matrix(self, role: str, rows: Rows) -> Matrix:
        bias = self._vector(f"{role}.bias")
        return Matrix(self._resting(role, rows).values(), None if bias is None else bias[rows])


class Attention(Sublayer):
    kind = "attn"

    def _parts(self, tiles: Sequence[Tile]) -> Iterator[Part]:
        spec, output = self._spec, self._resting(self._last)
        rotary, size, group = spec.rotary_at(self._layer), spec.head_size, spec.heads // spec.kv_heads
        # With each pair side by side, RoPE is one complex product in place. The scores do not depend on the order.
        order = np.concatenate([np.arange(rotary.size).reshape(2, -1).T.ravel(), np.arange(rotary.size, size)])
        gains = [gain if gain is None else gain[order] for gain in map(self._vector, ("q_norm", "k_norm"))]
        turns = cache(lambda length: op.phases(rotary, length).to(self._place))

        def run(first_head: int, weights: list[Matrix], tile: Tile, x: Tensor, total: Tensor | None) -> Tensor:
            slots = len(x) // tile.pack.tokens
            q, k, v = (matrix(x).view(slots, tile.pack.tokens, -1, size) for matrix in weights[:3])
            for heads, gain in zip((q, k), gains, strict=True):
                if gain is not None:
                    normalized(heads, gain, spec.norm_epsilon, out=heads)
            for number, (tokens, length) in enumerate(tile.pack.runs()):
                start = tile.pack.cache.lengths[number] if tile.pack.cache else 0
                prompts = [each[:, tokens].unflatten(1, (-1, length)) for each in (q, k, v)]
                for heads in prompts[:2]:
                    _rotate(heads[..., : rotary.size], turns(start + length)[start:])
                if kept := tile.pack.cache:
                    prompts[1:] = (kept.extended((self._layer, first_head, number, at), prompts[at]) for at in (1, 2))
                self._attend(*prompts)
            context = q.flatten(0, 1)
            for head in range(context.shape[1]):
                self._edits.apply(Site(self._layer, "head", first_head + head), tile, context[:, head])
            return weights[3].added(context.flatten(1), total)

        def paired(first: int, last: int) -> Rows:
            return (size * np.arange(first, last)[:, None] + order).ravel()

        for keys in slices(spec.kv_heads, self._sizes.key_heads):
            first, last = keys.start * group, keys.stop * group
            yield partial(
                run,
                first,
                [
                    self._matrix("q", paired(first, last)),
                    self._matrix("k", paired(keys.start, keys.stop)),
                    self._matrix("v", slice(keys.start * size, keys.stop * size)),
                    Matrix(output.columns(slice(first * size, last * size))),
                ],
            )

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> None:
        """Each is `[slots, prompts, tokens, heads, size]`. The context takes the place of the queries."""
        spec, length, start = self._spec, keys.shape[2], keys.shape[2] - queries.shape[2]
        q, k, v = (each.flatten(0, 1).transpose(1, 2) for each in (queries, keys, values))
        position = torch.arange(length, device=self._place)
        for rows in slices(length - start, QUERY_ROWS):
            oldest = max(0, start + rows.start + 1 - (spec.window_at(self._layer) or length))
            seen = slice(oldest, start + rows.stop if spec.causal else length)
            hidden = op.hidden_keys(spec, self._layer, position[rows] + start, position[seen])
            if spec.score_cap:
                grouped = q[:, :, rows].unflatten(1, (k.shape[1], -1))
                scores = op.capped(grouped @ k[:, :, None, seen].mT * spec.attention_scale, spec.score_cap)
                context = (scores.masked_fill_(hidden, -torch.inf).softmax(dim=-1) @ v[:, :, None, seen]).flatten(1, 2)
            else:
                context = functional.scaled_dot_product_attention(
                    q[:, :, rows], k[:, :, seen], v[:, :, seen], ~hidden, scale=spec.attention_scale, enable_gqa=True
                )
            queries[:, :, rows] = context.transpose(1, 2).unflatten(0, queries.shape[:2])


class FeedForward(Sublayer):
    kind = "ffn"

    def _parts(self, tiles: Sequence[Tile]) -> Iterator[Part]:
        def run(_: int, weights: list[Matrix], __: Tile, x: Tensor, total: Tensor | None) -> Tensor:
            return weights[2].added(self._activations(weights, x), total)

        return self._stretches(run, "")

    def _stretches(self, run: Callable[..., Tensor], suffix: str) -> Iterator[Part]:
        down = self._resting(self._last + suffix)
        for units in slices(self._spec.ffn_width, self._sizes.ffn_units):
            inward = (self._matrix(role + suffix, units) for role in ("gate", "up"))
            yield partial(run, units.start, [*inward, Matrix(down.columns(units))])

    def _activations(self, weights: list[Matrix], x: Tensor) -> Tensor:
        return weights[0](x, self._spec.activation, by_column=True).mul_(weights[1](x, by_column=True))


class Experts(FeedForward):
    def _parts(self, tiles: Sequence[Tile]) -> Iterator[Part]:
        router = self._matrix("router", slice(None))
        routes = {id(tile): _Routes(op.routing_of(self._spec, router(tile.spare(0)))) for tile in tiles}

        def run(expert: int, unit: int, weights: list[Matrix], tile: Tile, x: Tensor, total: Tensor) -> Tensor:
            rows, shares = routes[id(tile)].to(expert)
            if not len(rows):
                return total
            act = self._activations(weights, x[padded(rows)])
            self._edits.apply(Site(self._layer, "expert", expert), tile, act[: len(rows)], unit, rows)
            return total.index_add_(0, rows, weights[2](act)[: len(rows)].mul_(shares))

        for expert in range(self._spec.experts):
            if any(each.counts[expert] for each in routes.values()):
                yield from self._stretches(partial(run, expert), f".{expert}")


class _Routes:
    def __init__(self, routing: Tensor) -> None:
        experts, rows = routing.T.nonzero(as_tuple=True)
        self.counts: list[int] = experts.bincount(minlength=routing.shape[1]).tolist()
        self._rows, self._shares, self._starts = (
            rows.clone(),
            routing[rows, experts, None],
            np.cumsum([0, *self.counts]),
        )

    def to(self, expert: int) -> tuple[Tensor, Tensor]:
        chosen = slice(*self._starts[expert : expert + 2])
        return self._rows[chosen], self._shares[chosen]


def _rotate(pairs: Tensor, turns: Tensor) -> None:
    pairs = pairs.unflatten(-1, (-1, 2))
    # A head of odd size cannot be seen as complex numbers where it lies.
    aligned = pairs if pairs.stride(-3) % 2 == 0 else pairs.clone(memory_format=torch.contiguous_format)
    torch.view_as_complex(aligned).mul_(turns)
    if aligned is not pairs:
        pairs.copy_(aligned)
