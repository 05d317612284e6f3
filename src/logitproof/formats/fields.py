"""Reads one part of a packed matrix, such as its codes or its scales, with a row for each output."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from logitproof.formats.decoding import decode
from logitproof.formats.stored import Array, StoredTensor

_WORD_BITS = 32
# The exponent bits and mantissa bits of each 8-bit float.
FP8 = {"F8_E4M3": (4, 3), "F8_E5M2": (5, 2)}


@dataclass(frozen=True)
class Field:
    """Holds floats, or codes in a bit stream: code i starts at bit i times `bits`, and its lowest bit comes first."""

    stored: StoredTensor
    meaning: str | None = None
    """This names what the codes stand for, as `code_values` takes it. Ordinary floats have none."""
    transposed: bool = False
    """If this is set, the tensor has a column for each output."""
    across_rows: bool = False
    """If this is set, the stream runs through the outputs, and not through one output's inputs."""
    places: tuple[int, ...] = (0,)
    """In a stream across rows, each run of this many outputs is stored in these places."""
    less_one: bool = False
    """If this is set, 1 was taken off each code. Where codes fill a word evenly, a 0 borrowed from its neighbour."""

    @property
    def bits(self) -> int:
        assert self.meaning
        return len(code_values(self.meaning)).bit_length() - 1

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Says whether the tensor has the size of a field of this shape. Axes of length 1 do not count."""
        sizes, axis = list(shape), -2 if self.across_rows else -1
        if self.meaning:
            sizes[axis] = -(-sizes[axis] * self.bits // (8 * self._item_bytes))
        wanted = sizes[::-1] if self.transposed else sizes
        return [size for size in wanted if size != 1] == [size for size in self.stored.shape if size != 1]

    def values(self, rows: Array, width: int) -> Array:
        """Returns some rows as float32, given the number of columns."""
        if self.meaning:
            return code_values(self.meaning).take(self.codes(rows, width))
        return decode(np.ascontiguousarray(self._items(width)[rows]).view(np.uint8), self.stored.type)

    def codes(self, rows: Array, width: int) -> Array:
        if self.across_rows:
            return self._codes_across_rows(rows, width)
        items = self._items(-(-width * self.bits // (8 * self._item_bytes)))
        return _split(np.ascontiguousarray(items[rows]).view(np.uint8), self.bits)[:, :width]

    @property
    def _item_bytes(self) -> int:
        return self.stored.nbytes // math.prod(self.stored.shape)

    def _items(self, width: int) -> Array:
        items = np.asarray(np.memmap(self.stored.path, np.uint8, "r", self.stored.offset, self.stored.nbytes))
        items = items.view(f"<u{self._item_bytes}")
        return items.reshape(width, -1).T if self.transposed else items.reshape(-1, width)

    def _codes_across_rows(self, rows: Array, width: int) -> Array:
        run, place = np.divmod(rows, len(self.places))
        first, shift = np.divmod((run * len(self.places) + np.take(self.places, place)) * self.bits, _WORD_BITS)
        shift = shift.astype(np.uint32)[:, None]
        codes = self._words(first, width) >> shift
        if (split := np.flatnonzero(shift[:, 0] + self.bits > _WORD_BITS)).size:
            codes[split] |= self._words(first[split] + 1, width) << (_WORD_BITS - shift[split])
        if self.less_one and _WORD_BITS % self.bits:
            codes += 1
        return np.asarray(codes.astype(np.uint8) & np.uint8(2**self.bits - 1))

    def _words(self, numbers: Array, width: int) -> Array:
        distinct, back = np.unique(numbers, return_inverse=True)
        words = np.ascontiguousarray(self._items(width)[distinct])
        if self.less_one and not _WORD_BITS % self.bits:
            words += sum(1 << shift for shift in range(0, _WORD_BITS, self.bits))
        return np.asarray(words[back])


def _split(stream: Array, bits: int) -> Array:
    """Cuts each row of bytes into its codes."""
    if bits == 8:
        return stream
    count = 8 // math.gcd(bits, 8)
    run_bytes = count * bits // 8
    runs = np.pad(stream, ((0, 0), (0, -stream.shape[1] % run_bytes))).reshape(len(stream), -1, run_bytes)
    codes = np.empty((*runs.shape[:2], count), np.uint8)
    for number in range(count):
        byte, shift = divmod(number * bits, 8)
        code = runs[..., byte] >> shift
        codes[..., number] = (code | runs[..., byte + 1] << (8 - shift) if shift + bits > 8 else code) & (2**bits - 1)
    return codes.reshape(len(stream), -1)


@cache
def code_values(meaning: str) -> Array:
    """Returns what each code stands for.

    `meaning` is a small float type, UINTn, INTn for a signed number plus 2^(n - 1), or In for one in a signed byte.
    """
    if meaning in FP8:
        sizes = _fp8_sizes(meaning)
        values = np.concatenate([sizes, -sizes])
    elif meaning == "F4_E2M1":
        values = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    elif meaning == "F8_E8M0":
        values = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan)
    elif meaning[1:].isdigit():
        numbers, half = np.arange(256, dtype=np.uint8).view(np.int8).astype(int), 2 ** (int(meaning[1:]) - 1)
        values = np.where((-half <= numbers) & (numbers < half), numbers, np.nan)
    else:
        count = 2 ** int(meaning[-1])
        values = np.arange(count) - (0 if meaning.startswith("U") else count // 2)
    return np.asarray(values, np.float32)


def _fp8_sizes(type_name: str) -> Array:
    exponent_bits, mantissa_bits = FP8[type_name]
    exponent, mantissa = np.divmod(np.arange(128), 2**mantissa_bits)
    fraction = mantissa / 2**mantissa_bits + (exponent > 0)
    sizes: Array = np.ldexp(fraction, np.maximum(exponent, 1) - (2 ** (exponent_bits - 1) - 1))
    # E4M3 gives up only its last code to NaN. E5M2 ends as float16 does.
    last = [np.nan] if type_name == "F8_E4M3" else [np.inf, np.nan, np.nan, np.nan]
    sizes[-len(last) :] = last
    return sizes
