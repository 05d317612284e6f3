"""Lists the ways in which a converter may have stored a network's parameters, from names and shapes alone."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cache, partial
from itertools import combinations, product

import gguf
import numpy as np

from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.stored import Array, StoredTensor
from logitproof.graph.step import Shape
from logitproof.graph.weights import Weight
from logitproof.verify.file.weights.learned.lines import Cut, squeezed
from logitproof.verify.file.weights.learned.rebuilt import Use, in_source_layout
from logitproof.verify.file.weights.learned.recipe import (
    MINUS_EXP,
    PLUS_ONE,
    UNCHANGED,
    Formula,
    Link,
    SourcePool,
    TensorRecipe,
)

_MOST_ORIGINS = 24
_MOST_RATES = 2**20
_FUSED_ROLES = ("qkv", "q", "k", "v", "gate", "up")
_FUSED_ROLE = re.compile(rf"[a-z]+[._]({'|'.join(_FUSED_ROLES)})[._]")
_BY_VALUE_HEAD = re.compile(r"attn_qkv|attn_gate|ssm_(?!norm)")
_QUERIES_OR_KEYS = re.compile(r"attn_[qk](_norm)?\.")


@dataclass(frozen=True, eq=False)
class TensorOrigin:
    """Says which tensors of a block hold a parameter, by their names within the block, and in what form."""

    recipes: Mapping[str, TensorRecipe]

    def weight(self, pool: SourcePool) -> Weight:
        uses = [Use(pool[name], recipe, recipe.links[0]) for name, recipe in self.recipes.items()]
        return in_source_layout(uses, replace(uses[0].tensor, shape=uses[0].link.shape))

    def goes_with(self, other: "TensorOrigin") -> bool:
        """Says whether a matrix and a bias come from tensors that belong together, and in the same order."""
        return len(self.recipes) == len(other.recipes) and all(
            name.rpartition(".")[0] == other_name.rpartition(".")[0]
            and np.array_equal(recipe.links[0].origins, other_recipe.links[0].origins)  # type: ignore[arg-type]
            for (name, recipe), (other_name, other_recipe) in zip(
                self.recipes.items(), other.recipes.items(), strict=True
            )
        )

    def with_rope_pairs(self, head: int, rotated: int) -> "TensorOrigin":
        """Takes the rows of Q or K to be in the order in which llama.cpp's RoPE pairs neighbours."""
        (name, recipe), *others = self.recipes.items()
        if others or not _QUERIES_OR_KEYS.match(name) or recipe.cut.count % head:
            return self
        order = np.arange(recipe.cut.count).reshape(-1, head)
        order[:, :rotated] = order[:, :rotated].reshape(len(order), 2, -1).swapaxes(1, 2).reshape(len(order), -1)
        return self._reordered(order.ravel(), recipe.cut, recipe.links[0].cut)

    def with_values_by_turns(self, key_heads: int, value_heads: int, width: int) -> "TensorOrigin":
        """Takes a recurrent layer's value heads to go through the key heads by turns, and not in runs."""
        (name, recipe), *others = self.recipes.items()
        cuts = [cut.turned if name.startswith("ssm_out") else cut for cut in (recipe.cut, recipe.links[0].cut)]
        # The values come last in a tensor that also holds queries and keys.
        order = np.arange(cuts[0].count)
        values = order[-width:]
        if others or not _BY_VALUE_HEAD.match(name) or len(values) not in (width, value_heads):
            return self
        values[:] = values.reshape(key_heads, value_heads // key_heads, -1).swapaxes(0, 1).flatten()
        return self._reordered(order, *cuts)

    def _reordered(self, order: Array, file_cut: Cut, own_cut: Cut) -> "TensorOrigin":
        ((name, recipe),) = self.recipes.items()
        if recipe.links[0].origins is not None and np.array_equal(recipe.links[0].origins, order):
            return self
        return TensorOrigin({name: TensorRecipe(file_cut, (replace(recipe.links[0], cut=own_cut, origins=order),))})


def stated_count(file: GGUFFile, key: str) -> int:
    """Returns the value of one of the architecture's keys, the largest if each block has its own, or else 0."""
    return int(np.max(file.metadata.get(f"{file.architecture}.{key}", 0)))


def possible_origins(shapes: Mapping[str, Shape], pool: SourcePool, file: GGUFFile) -> dict[str, list[TensorOrigin]]:
    """Returns the origins of each parameter of a block, or of those outside all blocks. The likeliest comes first."""
    head_counts = list(_head_counts(file))

    def among(name: str, choices: Sequence[Sequence[str]]) -> list[TensorOrigin]:
        tensors = ({each: pool[each] for each in choice} for choice in choices)
        found = [origin for each in tensors for origin in _origins(name, shapes[name], each, head_counts)]
        return sorted(found, key=lambda each: -_likeness(name, each.recipes))[:_MOST_ORIGINS]

    named = {name: among(name, [[each] for each in _usual_names(name, pool)]) for name in shapes}
    holders = ({tensor for origin in origins for tensor in origin.recipes} for origins in named.values())
    taken = {tensor for tensors in holders if len(tensors) == 1 for tensor in tensors}
    free = [name for name in pool if name not in taken]
    roles = {name: _FUSED_ROLES.index(role[1]) for name in free if (role := _FUSED_ROLE.match(name))}
    fused = [each for count in (2, 3) for each in combinations(sorted(roles, key=roles.__getitem__), count)]
    fused = [parts for parts in fused if len({re.split("[._]", name)[0] for name in parts}) == 1]
    return {name: origins or among(name, [*([each] for each in free), *fused]) for name, origins in named.items()}


def _origins(
    name: str, shape: Shape, tensors: SourcePool, head_counts: Collection[tuple[int, int, int]]
) -> Iterator[TensorOrigin]:
    if math.prod(shape) != sum(math.prod(each.shape) for each in tensors.values()):
        return
    if len(squeezed(shape)) == 1:
        own_cuts, file_cuts = [Cut.elements(shape)], [[Cut.elements(each.shape)] for each in tensors.values()]
    else:
        own_cuts = [Cut.plain(shape), Cut.plain(shape).turned]
        # Latent attention's keys are stored transposed, head by head.
        plain = [Cut.plain(each.shape) for each in tensors.values()]
        file_cuts = [[cut, cut.turned] if cut.planes > own_cuts[0].planes else [cut] for cut in plain]
    for own, *cuts in product(own_cuts, *file_cuts):
        if all(cut.length == own.length for cut in cuts):
            by_name = dict(zip(tensors, cuts, strict=True))
            for orders, formula in product(_orders(by_name, head_counts), _formulas(name, shape, tensors)):
                links = (Link(name, shape, own, order, formula) for order in orders)
                yield TensorOrigin(
                    {key: TensorRecipe(cut, (link,)) for (key, cut), link in zip(by_name.items(), links, strict=True)}
                )


def _orders(cuts: Mapping[str, Cut], head_counts: Collection[tuple[int, int, int]]) -> Iterator[Sequence[Array | None]]:
    """Yields, for each tensor, where the parameter has its lines. Fused parts follow one another, group by group."""
    first, *others = cuts.values()
    sizes = [cut.count for cut in cuts.values()]
    yield _grouped(sizes, first.planes) if others else [None]
    if len(sizes) == 2 and sizes[0] == sizes[1]:
        yield _grouped(sizes, sizes[0])
    for counts in (each for each in head_counts if each[1] > 1):
        if next(iter(cuts)).startswith("attn_qkv") and sizes[0] % sum(counts) == 0:
            parts = [sizes[0] // sum(counts) * count for count in counts]
            if all(size % counts[1] == 0 for size in (*parts, *sizes[1:])):
                orders = _grouped([*parts, *sizes[1:]], counts[1])
                yield [np.concatenate(orders[:3]), *orders[3:]]
        elif len(sizes) == 3 and all(size % counts[1] == 0 for size in sizes):
            yield _grouped(sizes, counts[1])


def _grouped(sizes: Sequence[int], groups: int) -> list[Array]:
    if any(size % groups for size in sizes):
        groups = 1
    lines = np.arange(sum(sizes)).reshape(groups, -1)
    return [part.ravel() for part in np.split(lines, np.cumsum(sizes[:-1]) // groups, axis=1)]


def _formulas(name: str, shape: Shape, tensors: SourcePool) -> Iterator[Formula]:
    tensor, *others = tensors.values()
    is_rate = not others and not name.endswith(("weight", "bias")) and math.prod(shape) <= _MOST_RATES
    if is_rate and (tensor.rows() < 0).all():
        yield MINUS_EXP
    yield UNCHANGED
    if len(shape) == 1 and name.endswith("weight"):
        yield PLUS_ONE


def _head_counts(file: GGUFFile) -> Iterator[tuple[int, int, int]]:
    """Yields how many heads of queries, keys and values attention has, and how many a recurrent layer has."""
    count = partial(stated_count, file)
    if heads := count("attention.head_count"):
        yield heads, (key_heads := count("attention.head_count_kv") or heads), key_heads
    if groups := count("ssm.group_count"):
        yield groups, groups, count("ssm.time_step_rank")


def _usual_names(name: str, pool: Mapping[str, StoredTensor]) -> list[str]:
    """Returns the tensors that the gguf package pairs with this name, in any architecture."""
    stem, ending = name.rsplit(".", 1) if name.endswith((".weight", ".bias")) else (name, "weight")
    stems = _name_map().get(stem) or _name_map().get(f"/{stem.rpartition('.')[2]}") or {}
    return [each for usual in stems for each in (f"{usual}.{ending}", usual) if each in pool]


@cache
def _name_map() -> dict[str, dict[str, None]]:
    """Maps a name within a block to the file's names for it. Outside the blocks, a slash and its last word do."""
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for kind, spellings in (gguf.TensorNameMap.mappings_cfg | gguf.TensorNameMap.block_mappings_cfg).items():
        for spelling in spellings:
            key = spelling.partition("{bid}.")[2] or f"/{spelling.rpartition('.')[2]}"
            names[key][gguf.TENSOR_NAMES.get(kind, "").removeprefix("blk.{bid}.")] = None
    return names


def _likeness(name: str, tensors: Collection[str]) -> float:
    return SequenceMatcher(None, name, " ".join(tensors)).ratio()
