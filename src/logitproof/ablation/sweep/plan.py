"""Fits a sweep into its memory: the sizes of parts and tiles, and waves where not all branches fit at once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from logitproof.ablation.sweep.tiles import even_slices
from logitproof.graph.taps import role_of
from logitproof.model.model import Model

QUERY_ROWS = 128
"""Attention takes this many queries of a prompt at a time, so its memory does not grow with the square."""
_BLOCK = 256
_LEAST_TILE_ROWS, _LEAST_MATRIX_ELEMENTS = 64, 2**20


@dataclass(frozen=True)
class Sizes:
    key_heads: int
    ffn_units: int
    vocabulary_rows: int
    tile_rows: int
    in_parts: bool


@dataclass(frozen=True)
class Wave:
    packs: list[list[int]]
    """The numbers of its prompts."""
    branches: slice


@dataclass(frozen=True)
class Plan:
    sizes: Sizes
    waves: list[Wave]
    room: int
    """A room that gives this same plan: where all fits at ease, only what it takes."""
    tile_bytes: int


class NoRoom(Exception):
    def __init__(self, needed: int) -> None:
        self.needed = needed


def make_plan(
    model: Model, lengths: Sequence[int], branches: int, room: int, matrix_elements: int, tile_rows: int
) -> Plan:
    """The last two are what the device likes best. They shrink until half of the room is left for the branches."""
    spec, longest, tokens = model.spec, max(lengths), sum(lengths)
    # Each expert sees only its share of a tile.
    tile_rows *= min(4, spec.experts // spec.experts_used) if spec.experts else 1
    results = 16 * (branches + 1) * tokens + 16 * branches * max(spec.width, spec.ffn_width * bool(spec.experts))
    options = []
    while True:
        sizes = sizes_for(model, matrix_elements, min(tile_rows, (branches + 1) * tokens))
        fixed = results + _weight_bytes(model, sizes) + _tile_bytes(model, sizes, lengths)
        row = 4 * spec.width * (3 if sizes.in_parts else 1) + 12 * spec.experts_used + 100
        least = fixed + 2 * longest * row
        options.append((least, sizes, (room - fixed) // row))
        if least <= room and (2 * fixed <= room or fixed + (branches + 1) * tokens * row <= room):
            break
        if tile_rows <= _LEAST_TILE_ROWS and matrix_elements <= _LEAST_MATRIX_ELEMENTS:
            options.sort(key=lambda option: -option[0])
            break
        tile_rows = max(tile_rows // 2, _LEAST_TILE_ROWS)
        matrix_elements = max(matrix_elements // 2, min(matrix_elements, _LEAST_MATRIX_ELEMENTS))
    least, sizes, rows = options[-1]
    if least > room:
        raise NoRoom(least)
    waves = _waves(lengths, branches, rows, sizes.tile_rows)
    at_ease = len(options) == 1 and rows >= (branches + 1) * tokens
    taken = fixed + (branches + 1) * tokens * row if at_ease else room
    return Plan(sizes, waves, taken, _tile_bytes(model, sizes, lengths))


def _waves(lengths: Sequence[int], branches: int, rows: int, tile_rows: int) -> list[Wave]:
    """Splitting the prompts repeats no arithmetic. Splitting the branches repeats the intact run."""
    waves = []
    for group in grouped(sorted(range(len(lengths)), key=lengths.__getitem__), lengths, rows // (branches + 1)):
        packs, slots = grouped(group, lengths, tile_rows), rows // sum(lengths[each] for each in group)
        waves += [Wave(packs, each) for each in even_slices(0, branches, slots - 1)]
    return waves


def grouped(prompts: Sequence[int], lengths: Sequence[int], most: int) -> list[list[int]]:
    groups: list[list[int]] = []
    room = 0
    for prompt in prompts:
        if lengths[prompt] > room:
            groups.append([])
            room = most
        groups[-1].append(prompt)
        room -= lengths[prompt]
    return groups


def sizes_for(model: Model, matrix_elements: int, tile_rows: int) -> Sizes:
    spec = model.spec
    rows, group_rows = matrix_elements // spec.width, spec.heads // spec.kv_heads * spec.head_size
    units = max(_BLOCK, rows // _BLOCK * _BLOCK)
    sizes = Sizes(
        key_heads=min(spec.kv_heads, max(1, rows // group_rows)),
        ffn_units=min(spec.ffn_width, units),
        # Several passes go over the logits of a tile.
        vocabulary_rows=min(spec.vocab_size, units, max(1024, tile_rows // 2)),
        tile_rows=tile_rows,
        in_parts=bool(spec.experts),
    )
    return replace(sizes, in_parts=True) if sizes.key_heads < spec.kv_heads or units < spec.ffn_width else sizes


def _part_width(model: Model, sizes: Sizes) -> int:
    spec = model.spec
    return max(sizes.key_heads * spec.heads // spec.kv_heads * spec.head_size, sizes.ffn_units, sizes.vocabulary_rows)


def _weight_bytes(model: Model, sizes: Sizes) -> int:
    """A sublayer's last matrix as it is stored, and one part's four, with what it takes to unpack and pack one."""
    last = ("attn_out", "attn_proj", "ffn_out", "ffn_proj")
    resting = max(weight.stored.nbytes for name, weight in model.weights.lazy.items() if role_of(name) in last)
    return resting + 8 * 4 * model.spec.width * _part_width(model, sizes)


def _tile_bytes(model: Model, sizes: Sizes, lengths: Sequence[int]) -> int:
    spec, longest = model.spec, max(lengths)
    rows, heads = max(sizes.tile_rows, longest), sizes.key_heads * spec.heads // spec.kv_heads
    queries = rows if rows > longest else min(longest, QUERY_ROWS)
    turns = 4 * spec.head_size * sum(set(lengths))
    per_row = 4 * spec.width + 8 * _part_width(model, sizes) + 8 * spec.experts
    return turns + 4 * (rows * per_row + 4 * queries * heads * longest)
