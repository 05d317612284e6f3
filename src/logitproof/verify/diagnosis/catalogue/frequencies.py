"""Faults in how far RoPE turns each pair."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from logitproof.families.rope_config import Llama3
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Scores
from logitproof.graph.rope import Rope
from logitproof.graph.step import Step
from logitproof.graph.taps import layer_of, role_of
from logitproof.verify.judges.faults import Change, Fault

Alter = Callable[[Rope, float], Rope]

_BASES = (1e2, 1e3, 5e3, 1e4, 2.5e4, 5e4, 1e5, 2.5e5, 5e5, 1e6, 5e6, 1e7, 1e8)
_FACTORS = (0.25, 0.5, 1, 2, 4, 8, 16, 32)


def frequency_faults(graph: Graph) -> Iterator[Fault]:
    windowed = {layer_of(tap) for tap, op in graph.ops(Scores).items() if op.window}
    # The blocks without a window come first, as theirs is the RoPE that an engine is sure to know.
    ropes = sorted(graph.ops(Rope).items(), key=lambda item: (not item[1].applied, layer_of(item[0]) in windowed))
    # An indexer's RoPE differs from attention's only in the layout of its heads.
    ropes = [(tap, op) for tap, op in ropes if not role_of(tap).startswith("index")]
    kinds = list(dict.fromkeys(op for _, op in ropes if op.applied)) or [ropes[0][1]]
    rope, scaling = kinds[0], partial(_fault, "rope_scaling")
    for size in dict.fromkeys(rope.head_size * eighths // 8 for eighths in range(8, 0, -1)):
        if size and size % 2 == 0 and size != rope.size:
            yield _fault("rotary_dim", f"The engine rotates {size} elements of each head.", partial(_resized, size))
    if len(kinds) > 1:
        yield _fault("rope_base", "The engine uses the global RoPE in every block.", partial(_like, rope))
    if rope != rope.unscaled() or rope.magnitude != 1:
        yield scaling("The engine ignores the RoPE scaling.", lambda each, _: replace(each.unscaled(), magnitude=1.0))
        yield scaling("The engine ignores the RoPE factors.", lambda each, _: each.unscaled())
        yield scaling("The engine ignores RoPE's magnitude.", lambda each, _: replace(each, magnitude=1.0))
        yield scaling(
            "The engine applies RoPE's magnitude twice.", lambda each, _: replace(each, magnitude=each.magnitude**2)
        )
    if rope.yarn:
        does = "rounds" if not rope.yarn.whole_bounds else "does not round"
        remedy = "Round YaRN's bounds unless the config sets `truncate` to false. No GGUF can record that."
        yield replace(scaling(f"The engine {does} YaRN's bounds to whole pairs.", _other_bounds), remedy=remedy)
    if rope.long_factors:
        yield scaling(
            "The engine uses LongRoPE's long factors on a short prompt.", lambda each, _: replace(each, long_after=0)
        )
        yield scaling(
            "The engine uses LongRoPE's short factors on a long prompt.", lambda op, _: replace(op, long_factors=())
        )
    for kind in (*kinds, None) if len(kinds) > 1 else (None,):
        only = None if kind is None else frozenset(tap for tap, op in ropes if op == kind)
        yield _fault("rope_base", "The engine's RoPE base is {}.", Rope.with_base, ((kind or rope).base, *_BASES), only)
        yield scaling("The engine divides every position by {}.", Rope.unscaled, _FACTORS, only)
    for rebased in _llama3_rebasings(rope):
        yield _fault("rope_base", "The engine's RoPE base is {}.", rebased, (rope.base, *_BASES))
    if rope.yarn:
        yield scaling("The engine's YaRN factor is {}.", _other_yarn, _FACTORS)
    if len(set(rope.factors)) > 1:
        yield scaling("The engine divides the slow frequencies by {}.", _stretched, _FACTORS)
    yield scaling(
        "The engine's RoPE magnitude is {}.", lambda each, value: replace(each, magnitude=value), (rope.magnitude,)
    )


def _fault(
    cause: str, claim: str, alter: Alter, guesses: tuple[float, ...] = (), only: frozenset[str] | None = None
) -> Fault:
    def change(step: Step, _: object, value: float) -> Change | None:
        if not isinstance(step.op, Rope) or (only and step.tap not in only) or (op := alter(step.op, value)) == step.op:
            return None
        return Change(replace(step, op=op))

    return Fault(cause, claim, change, guesses=guesses)


def _like(wanted: Rope, rope: Rope, _: float) -> Rope:
    """Blocks whose heads have another size can only share the base."""
    return wanted if wanted.head_size == rope.head_size else rope.with_base(wanted.base)


def _resized(size: int, rope: Rope, _: float) -> Rope:
    size = min(size, rope.head_size)
    short, long = ((table + table[-1:] * size)[: size // 2] for table in (rope.factors, rope.long_factors))
    return replace(rope, factors=short, long_factors=long, unrotated=rope.head_size - size)


def _stretched(rope: Rope, factor: float) -> Rope:
    """Changes the scaling's factor, and keeps how Llama 3 and YaRN blend each frequency between kept and divided."""
    slowing = 1 - 1 / np.array(rope.factors)
    divided = slowing / (1 - 1 / rope.yarn.factor if rope.yarn else slowing.max()) if slowing.any() else slowing
    return replace(rope, factors=tuple(1 / (1 - divided + divided / factor)))


def _other_bounds(rope: Rope, _: float) -> Rope:
    yarn = rope.yarn and replace(rope.yarn, whole_bounds=not rope.yarn.whole_bounds)
    return replace(rope, yarn=yarn).with_base(rope.base)


def _other_yarn(rope: Rope, factor: float) -> Rope:
    yarn = rope.yarn and replace(rope.yarn, factor=factor)
    return replace(rope, yarn=yarn, magnitude=yarn.magnitude).with_base(rope.base) if yarn else rope


def _llama3_rebasings(rope: Rope) -> Iterator[Alter]:
    """Yields the faults of an engine that derives Llama 3's factors from a wrong base, and not from the file."""
    factors, pairs = np.array(rope.factors), len(rope.factors)
    if rope.yarn or rope.long_factors or factors.min() == factors.max():
        return

    def rebased(original: int, op: Rope, base: float) -> Rope:
        settings = Llama3.model_construct(
            rope_type="llama3",
            rope_theta=base,
            factor=float(factors.max()),
            low_freq_factor=1,
            high_freq_factor=4,
            original_max_position_embeddings=original,
        )
        return replace(settings.rope(pairs, original), unrotated=op.unrotated)

    # A blended frequency gives away the original context.
    kept = (1 / factors - 1 / factors.max()) / (1 - 1 / factors.max() or 1)
    contexts = ((1 + 3 * kept) * 2 * np.pi * rope.base ** (np.arange(pairs) / pairs))[(kept > 0) & (kept < 1)]
    for original in [round(contexts[0])] if contexts.size else [2**power for power in range(3, 18)]:
        if np.allclose(rebased(original, rope, rope.base).factors, factors, rtol=1e-4):
            yield partial(rebased, original)
