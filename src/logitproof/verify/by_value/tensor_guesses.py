"""Guesses that the engine takes a tensor in another form than the learned map says."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from logitproof.engines.any_family.network import LazyNetwork
from logitproof.formats.stored import ALL_ROWS, Array, Rows
from logitproof.graph.weights import Weight
from logitproof.verify.by_value.guess import Guess, NetworkEdit
from logitproof.verify.file.weights.learned import LearnedMap

_Function = Callable[[Array, Any], Array]
"""Takes a tensor's values and the guess's value."""
_QUERIES_OR_KEYS = re.compile(r"\.[qk]_(proj|norm)\.(weight|bias)$")


@dataclass(frozen=True, eq=False, kw_only=True)
class _ComputedWeight(Weight):
    compute: Callable[[], Array]

    def rows(self, rows: Rows = ALL_ROWS) -> Array:
        return np.asarray(self.compute().reshape(-1, self.shape[-1])[rows], np.float32)


@dataclass(frozen=True, eq=False, kw_only=True)
class _RowwiseWeight(Weight):
    of: Weight
    function: Callable[[Array], Array]

    def rows(self, rows: Rows = ALL_ROWS) -> Array:
        return np.asarray(self.function(self.of.rows(rows)), np.float32)


@dataclass(frozen=True)
class TensorGuesses:
    """Each guess changes a kind of tensor in every block, because one wrong block shows in the file leg."""

    network: LazyNetwork
    learned: LearnedMap

    def undone(self, used: Sequence[str]) -> Iterator[Guess]:
        """Guesses that a change which was learned from the file is the converter's mistake."""
        by_cause = defaultdict(list)
        for name in used:
            if (change := self.learned.changes.get(name)) and change.as_stored:
                by_cause[change.cause].append(name)
        for cause, names in by_cause.items():
            kinds = list({_kind(name): name for name in reversed(names)}.values())[::-1]
            for chosen in [kinds, *([each] for each in kinds if kinds[1:])]:
                changed = [name for name in self._alike(*chosen) if name in self.learned.changes]
                how = self.learned.changes[chosen[0]].description
                weights = {name: x for name in changed if (x := self.learned.changes[name].as_stored)}
                claim = f"The converter has left {self._named(chosen)} {how}, and the engine does not expect that."
                mended = partial(self._as_in_source, changed)
                yield Guess(cause, claim, partial(_given, weights), mended=mended, is_files_own=True)

    def reworked(self, used: Sequence[str]) -> Iterator[Guess]:
        """Guesses about each tensor that the wrong span computes with."""
        for name in list({_kind(name): name for name in used}.values()):
            own, named = self.network.tensors[name], self._named([name])
            shape = own.shape
            if name in self.learned.only_in_source:
                yield from self._absent(name)
                continue
            if len(shape) == 1 and name.endswith("bias"):
                yield self._rowwise("tensor_missing", f"It does not add {named}.", name, lambda x, _: 0 * x, None)
            for offset in (1.0, -1.0, 2.0) if len(shape) == 1 and not name.endswith("bias") else ():
                claim = f"It computes as if {named} held the source's values plus {{}}."
                yield self._rowwise("norm_offset", claim, name, np.add, np.subtract, offset)
            if len(shape) > 1 and shape[-1] == shape[-2]:
                yield self._transposed(name, f"It computes with {named} transposed.")
            for rows in (1, 2, -1, -2) if len(shape) == 2 and "position" in name else ():
                claim = f"For each position, it takes the row of {named} that belongs to the position {-rows:+}."
                moved = np.roll(np.arange(shape[0]), rows)
                weight = _ComputedWeight(own.stored, compute=partial(own.rows, moved))
                yield Guess("position_offset", claim, partial(_given, {name: weight}), mended=lambda _: {})
            claim = f"It computes as if {named} held the source's values times {{}}."
            guess = self._rowwise("tensor_scaled", claim, name, np.multiply, np.divide, 1.0)
            yield replace(guess, guesses=(0.1, 0.5, 1.2, 8.0), source_value=1.0)

    def for_other_pairing(self, *, neighbours: bool) -> dict[str, Weight]:
        """Returns the file's Q and K in the order that suits an engine whose RoPE pairs other elements."""
        config = self.network.config.get_text_config()
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        order, size = np.arange(head), min([head, *self.network.rotated_sizes])
        order[:size] = order[:size].reshape((2, -1) if neighbours else (-1, 2)).T.ravel()
        mended: dict[str, Weight] = {}
        for name in filter(_QUERIES_OR_KEYS.search, self.learned.file_tensors.keys() - self.learned.changes.keys()):
            if (rows := self.network.stored[name].shape[0]) % head == 0:
                moved = np.arange(rows).reshape(-1, head)[:, order].ravel()
                mended |= {
                    each: Weight(self.network.stored[name].stored, moved) for each in self.learned.file_tensors[name]
                }
        return mended

    def _absent(self, name: str) -> Iterator[Guess]:
        """The reference takes the source's values for a tensor that the file lacks."""
        claim = f"The file has nothing for the source's {name}, and the engine computes without it."
        for filler in (0.0, 1.0) if len(self.network.tensors[name].shape) == 1 else ():
            guess = self._rowwise("tensor_missing", claim, name, np.full_like, None, filler)
            yield replace(guess, mended=lambda _: {}, is_files_own=True)

    def _rowwise(
        self, cause: str, claim: str, name: str, function: _Function, inverse: _Function | None, value: Any = None
    ) -> Guess:
        def applied(weights: Mapping[str, Weight], function: _Function, value: Any) -> dict[str, Weight]:
            return {
                key: _RowwiseWeight(each.stored, of=each, function=lambda rows: function(rows, value))
                for key, each in weights.items()
            }

        tensors = {each: self.network.tensors[each] for each in self._alike(name)}
        mended = partial(applied, self._in_file(list(tensors)), inverse) if inverse else None
        return Guess(cause, claim, lambda x: NetworkEdit(weights=applied(tensors, function, x)), value, mended=mended)

    def _transposed(self, name: str, claim: str) -> Guess:
        def turned(weights: Mapping[str, Weight]) -> dict[str, Weight]:
            return {key: _ComputedWeight(x.stored, compute=partial(_turned, x)) for key, x in weights.items()}

        tensors = {each: self.network.tensors[each] for each in self._alike(name)}
        mended = turned(self._in_file(list(tensors)))
        return Guess("transposed", claim, partial(_given, turned(tensors)), mended=lambda _: mended)

    def _as_in_source(self, names: Sequence[str], _: Any) -> dict[str, Weight]:
        """Returns each file tensor as the source's values end to end, where it holds nothing else."""
        mended: dict[str, Weight] = {}
        for key, stored in self._in_file(names).items():
            parts = [
                self.network.stored[x]
                for x in sorted(self.learned.file_tensors, key=_by_number)
                if key in self.learned.file_tensors[x]
            ]
            if sum(math.prod(each.shape) for each in parts) == math.prod(stored.shape):
                mended[key] = _ComputedWeight(stored.stored, compute=partial(_joined, parts))
        return mended

    def _in_file(self, names: Sequence[str]) -> dict[str, Weight]:
        return {key: self.learned.in_file_layout[key] for x in names for key in self.learned.file_tensors.get(x, ())}

    def _alike(self, *names: str) -> list[str]:
        kinds = set(map(_kind, names))
        return [each for each in self.network.tensors if _kind(each) in kinds]

    def _named(self, names: Sequence[str]) -> str:
        return " and ".join(dict.fromkeys(key for x in names for key in self.learned.file_tensors.get(x, (x,))))


def _given(weights: Mapping[str, Weight], _: Any) -> NetworkEdit:
    return NetworkEdit(weights=weights)


def _turned(weight: Weight) -> Array:
    return weight.values().swapaxes(-1, -2)


def _joined(parts: Sequence[Weight]) -> Array:
    return np.concatenate([each.values().ravel() for each in parts])


def _kind(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


def _by_number(name: str) -> list[int]:
    return [int(each) for each in re.findall(r"\.(\d+)\.", name)]
