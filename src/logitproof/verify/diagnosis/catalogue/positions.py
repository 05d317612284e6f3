"""Faults of RoPE: which elements it pairs, how far it turns them, and at which positions."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from logitproof.families.decoder.settings import Spec
from logitproof.families.rope_config import Llama3
from logitproof.formats.stored import Array
from logitproof.graph import numpy_ops as op
from logitproof.graph.rope import Rotary
from logitproof.graph.taps import role_of, tap_name
from logitproof.model.model import Model
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.diagnosis.faults import Change, Edit, Fault

Order = Callable[[Spec, str], Array | None]
"""For `q` or `k`: which column takes each column's place."""

_BASES = (1e2, 1e3, 5e3, 1e4, 2.5e4, 5e4, 1e5, 2.5e5, 5e5, 1e6, 5e6, 1e7, 1e8)
_FACTORS = (0.25, 0.5, 1, 2, 4, 8, 16, 32)
_LARGEST_OFFSET = 4096


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    sides = [side for side in "qk" if f"{side}_rope" in symptom.roles]
    groups = [group for group in ("qk", "q", "k") if all(side in symptom.roles for side in group)]
    for group, order in product(groups, _orders(symptom)):
        yield _reordered_rows(group, order, with_bias=True)
        if tap_name(symptom.layers[0], "q.bias") in symptom.model.weights:
            yield _reordered_rows(group, order, with_bias=False)
    if not sides:
        return
    yield adjacent_pairing()
    yield from (_reordered_for_rope(order, restored) for order, restored in _PAIRINGS)
    for side in sides:
        yield from (shifted_positions(side, offset) for offset in _likely_offsets(symptom))
    if symptom.position > 1:
        yield _restarting(symptom.position)
    yield from _sizes(symptom.model.spec)
    yield from _frequencies(symptom.model.spec)


def _to_neighbours(width: int, size: int) -> Array | None:
    """Within each run of `size`, the two halves are dealt out in turn, as GGUF's llama stores them."""
    return None if size % 2 or width % size else np.arange(width).reshape(-1, 2, size // 2).swapaxes(1, 2).ravel()


def _dealt(spec: Spec, side: str) -> Array | None:
    return _to_neighbours(spec.tap_shape(side, 1)[1], spec.head_size)


def _gathered(spec: Spec, side: str) -> Array | None:
    order = _dealt(spec, side)
    return None if order is None else np.argsort(order)


def _dealt_where_rotated(spec: Spec, side: str, inverse: bool) -> Array:
    """Elements that are not rotated stay in place."""
    columns = np.arange(spec.tap_shape(side, 1)[1]).reshape(-1, spec.head_size)
    order = np.arange(spec.rotary.size).reshape(2, -1).T.ravel()
    columns[:, : len(order)] = columns[:, np.argsort(order) if inverse else order]
    return columns.ravel()


def _miscounted(spec: Spec, side: str) -> Array | None:
    """Permuted as if K had as many heads as Q."""
    width = spec.tap_shape(side, 1)[1]
    return None if width % spec.heads else _to_neighbours(width, width // spec.heads)


def _miscounted_then_gathered(spec: Spec, side: str) -> Array | None:
    wrong, back = _miscounted(spec, side), _gathered(spec, side)
    return None if wrong is None or back is None else wrong[back]


_PAIRINGS: tuple[tuple[Order, bool], ...] = (
    (_gathered, True),
    (_gathered, False),
    (_dealt, True),
    (_dealt, False),
    (lambda spec, side: _dealt_where_rotated(spec, side, inverse=True), False),
    (lambda spec, side: _dealt_where_rotated(spec, side, inverse=False), False),
)


def _orders(symptom: Symptom) -> Iterator[Order]:
    yield from (_dealt, _gathered, _miscounted, _miscounted_then_gathered)
    if (role := role_of(symptom.tap)) in ("q", "k") and (found := symptom.column_order()) is not None:
        yield lambda spec, side: found if side == role else None


def _reordered_rows(sides: str, order_of: Order, with_bias: bool) -> Fault:
    def change(model: Model, stage: int, _: float) -> Change:
        def edit(side: str, order: Array) -> Edit:
            bias = 0 if with_bias else model.weights.bias_of(tap_name(stage, side))
            return lambda value, _: (value - bias)[:, order] + bias

        orders = {side: order_of(model.spec, side) for side in sides}
        return Change(edits={side: edit(side, order) for side, order in orders.items() if order is not None})

    claim = "It has the rows of Q or K in another order, so RoPE pairs the wrong ones."
    return Fault("rope_pairing", claim, change, part=sides)


def _rotated(model: Model, stage: int, x: Array, positions: Array) -> Array:
    rotary = model.spec.rotary_at(stage)
    angles = op.rope_angles(positions, rotary.base, rotary.factors_for(len(x)))
    return op.rope(x, angles, model.spec.head_size, rotary.magnitude)


def _rotating(sides: str, rotate: Callable[[Model, int, str, Array], Array]) -> Callable[[Model, int, float], Change]:
    def change(model: Model, stage: int, _: float) -> Change:
        def edit(side: str) -> Edit:
            def rotate_anew(_: Array, seen: Mapping[str, Array]) -> Array:
                return rotate(model, stage, side, seen[model.spec.inputs[f"{side}_rope"][0]])

            return rotate_anew

        return Change(edits={f"{side}_rope": edit(side) for side in sides})

    return change


def adjacent_pairing() -> Fault:
    return _reordered_for_rope(lambda spec, side: _dealt_where_rotated(spec, side, inverse=True), restored=True)


def _reordered_for_rope(order_of: Order, restored: bool) -> Fault:
    def rotate(model: Model, stage: int, side: str, x: Array) -> Array:
        order = order_of(model.spec, side)
        order = np.arange(x.shape[1]) if order is None else order
        turned = _rotated(model, stage, x[:, order], np.arange(len(x)))
        return turned[:, np.argsort(order)] if restored else turned

    claim = "Its RoPE confuses turning neighbours together with turning the two halves of a head."
    return Fault("rope_pairing", claim, _rotating("qk", rotate))


def shifted_positions(side: str, offset: int) -> Fault:
    def rotate(model: Model, stage: int, _: str, x: Array) -> Array:
        return _rotated(model, stage, x, np.arange(len(x)) + offset)

    return Fault("position_offset", f"{side.upper()}'s positions are off by {{}}.", _rotating(side, rotate), offset)


def shifted_alike(first: Fault, second: Fault) -> bool:
    """Attention sees only the distance between two positions, so this pair is harmless."""
    claims = {shifted_positions(side, 0).claim for side in "qk"}
    return {first.claim, second.claim} == claims and first.value == second.value


def _likely_offsets(symptom: Symptom) -> list[int]:
    offsets, spec = [1, -1, 2, -2], symptom.model.spec
    if role_of(symptom.tap) in ("q_rope", "k_rope"):
        rotary = spec.rotary_at(symptom.layers[-1])
        halves = [each.reshape(-1, spec.head_size)[:, : rotary.size] for each in (symptom.expected, symptom.actual)]
        expected, actual = ([1, 1j] @ each.reshape(len(each), 2, -1) for each in halves)
        tried = np.arange(-64, _LARGEST_OFFSET + 1)
        turns = np.exp(-1j * op.rope_angles(tried, rotary.base, rotary.factors_for(len(symptom.actual))))
        offsets.append(int(tried[np.nan_to_num((turns @ (expected.conj() * actual).sum(axis=0)).real).argmax()]))
    return [offset for offset in dict.fromkeys(offsets) if offset]


def _restarting(chunk: int) -> Fault:
    def rotate(model: Model, stage: int, _: str, x: Array) -> Array:
        return _rotated(model, stage, x, np.arange(len(x)) % chunk)

    return Fault("position_offset", "Its positions start again after every {} tokens.", _rotating("qk", rotate), chunk)


def _rotary_fault(
    cause: str,
    claim: str,
    alter: Callable[[Rotary, float], Rotary],
    guesses: tuple[float, ...] = (),
    local: bool | None = None,
) -> Fault:
    """`local` keeps it to the blocks with a window, or to those without."""

    def change(model: Model, stage: int, value: float) -> Change | None:
        before = model.spec.rotary_at(stage)
        if local not in (None, stage in model.spec.local_layers) or (after := alter(before, value)) == before:
            return None
        return Change({"rotary": after, "local_rotary": None})

    return Fault(cause, claim, change, guesses=guesses)


def _sizes(spec: Spec) -> Iterator[Fault]:
    def resized(size: int) -> Fault:
        def alter(rotary: Rotary, _: float) -> Rotary:
            tables = [(table + table[-1:] * size)[: size // 2] for table in (rotary.factors, rotary.long_factors)]
            return replace(rotary, factors=tables[0], long_factors=tables[1])

        return _rotary_fault("rotary_dim", f"It rotates {size} elements of each head.", alter)

    sizes = [spec.head_size * eighths // 8 for eighths in range(8, 0, -1)]
    return (resized(size) for size in dict.fromkeys(sizes) if size and size % 2 == 0 and size != spec.rotary.size)


def _llama3_rebasings(rotary: Rotary) -> Iterator[Callable[[Rotary, float], Rotary]]:
    """An engine that reads Llama 3's settings, not the stored factors, derives them from its own base."""
    factors, pairs = np.array(rotary.factors), len(rotary.factors)
    if rotary.yarn or rotary.long_factors or factors.min() == factors.max():
        return

    def rebased(original: int, _: Rotary, base: float) -> Rotary:
        settings = Llama3.model_construct(
            rope_type="llama3",
            rope_theta=base,
            factor=float(factors.max()),
            low_freq_factor=1,
            high_freq_factor=4,
            original_max_position_embeddings=original,
        )
        return settings.rotary(pairs, original)

    # A blended frequency gives away the original context.
    kept = (1 / factors - 1 / factors.max()) / (1 - 1 / factors.max() or 1)
    contexts = ((1 + 3 * kept) * 2 * np.pi * rotary.base ** (np.arange(pairs) / pairs))[(kept > 0) & (kept < 1)]
    for original in [round(contexts[0])] if contexts.size else [2**power for power in range(3, 18)]:
        if np.allclose(rebased(original, rotary, rotary.base).factors, factors, rtol=1e-4):
            yield partial(rebased, original)


def _frequencies(spec: Spec) -> Iterator[Fault]:
    def unscaled(rotary: Rotary, factor: float = 1) -> Rotary:
        return replace(rotary, factors=(factor,) * len(rotary.factors), long_factors=(), yarn=None)

    def stretched(rotary: Rotary, factor: float) -> Rotary:
        """Llama 3 and YaRN blend each frequency between kept and divided; this keeps the blend."""
        slowing = 1 - 1 / np.array(rotary.factors)
        divided = slowing / (1 - 1 / rotary.yarn.factor if rotary.yarn else slowing.max()) if slowing.any() else slowing
        return replace(rotary, factors=tuple(1 / (1 - divided + divided / factor)))

    def other_yarn(rotary: Rotary, factor: float) -> Rotary:
        yarn = rotary.yarn and replace(rotary.yarn, factor=factor)
        return replace(rotary, yarn=yarn, magnitude=yarn.magnitude).with_base(rotary.base) if yarn else rotary

    def scaling(claim: str, alter: Callable[[Rotary, float], Rotary], guesses: tuple[float, ...] = ()) -> Fault:
        return _rotary_fault("rope_scaling", claim, alter, guesses)

    rotary = spec.rotary
    if spec.local_rotary:
        yield _rotary_fault("rope_base", "It uses the global RoPE in every block.", lambda *_: rotary)
    if rotary != unscaled(rotary) or rotary.magnitude != 1:
        yield scaling("It ignores the RoPE scaling.", lambda each, _: replace(unscaled(each), magnitude=1.0))
        yield scaling("It ignores the RoPE factors.", lambda each, _: unscaled(each))
        yield scaling("It ignores RoPE's magnitude.", lambda each, _: replace(each, magnitude=1.0))
        yield scaling("It applies RoPE's magnitude twice.", lambda each, _: replace(each, magnitude=each.magnitude**2))
    if rotary.long_factors:
        yield scaling("It uses LongRoPE's long factors on a short prompt.", lambda each, _: replace(each, long_after=0))
        yield scaling(
            "It uses LongRoPE's short factors on a long prompt.", lambda each, _: replace(each, long_factors=())
        )
    for local in (False, True, None) if spec.local_rotary else (None,):
        own = (spec.local_rotary if local else None) or rotary
        yield _rotary_fault("rope_base", "Its RoPE base is {}.", Rotary.with_base, (own.base, *_BASES), local)
        yield _rotary_fault("rope_scaling", "It divides every position by {}.", unscaled, _FACTORS, local)
    for rebased in _llama3_rebasings(rotary):
        yield _rotary_fault("rope_base", "Its RoPE base is {}.", rebased, (rotary.base, *_BASES))
    if rotary.yarn:
        yield scaling("Its YaRN factor is {}.", other_yarn, _FACTORS)
    if len(set(rotary.factors)) > 1:
        yield scaling("It divides the slow frequencies by {}.", stretched, _FACTORS)
    yield scaling("Its RoPE magnitude is {}.", lambda each, value: replace(each, magnitude=value), (rotary.magnitude,))
