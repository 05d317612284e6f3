"""An engine on a model whose steps we know, which shows its values under the names of our taps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import ClassVar, Self

from logitproof.engines.engine import Engine
from logitproof.engines.feeds import Feed
from logitproof.engines.rounding import Precision, Rounding
from logitproof.errors import InputError
from logitproof.formats.stored import Array
from logitproof.model.model import NativeModel

Visit = Callable[[str, Array], Array]
"""Sees a tap, and returns it or what replaces it. It never changes the array in place."""
Edit = Callable[[Array], Array]


@dataclass(frozen=True)
class Sample:
    """The part of the logits that an engine shows, where it does not show all."""

    positions: Array
    token_ids: Array | None = None
    """For each position, the tokens whose log-probabilities are shown instead of all logits."""


class Backend(Engine, ABC):
    model: NativeModel

    editable: ClassVar[bool] = False
    has_cache: ClassVar[bool] = False
    has_cache_taps: ClassVar[bool] = False
    taps_change_graph: ClassVar[bool] = False
    """Reading taps makes it run other kernels than it would for a user."""
    has_exact_taps = True
    """Its taps are exactly the numbers that it went on to compute with."""
    has_known_kernels = True
    """Its 8-bit products are those that `int8_rounding.py` repeats."""
    may_shift_logits = False
    """Each row of its logits may have a constant added. If it shows only the top tokens, the likeliest is first."""
    chunks: tuple[int, ...] = ()
    """The tokens in each call of a recorded pass."""
    unknown_taps: Sequence[str] = ()
    """The names of the values that it shows and that the model does not have."""

    def __init__(self, model: NativeModel) -> None:
        self.model = model
        self._cached_tokens = 0

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        return self.model.graph.taps(cached and self.has_cache_taps)

    def precision(self, tap: str) -> Precision:
        return self.rounding.of(self.model, tap)

    def stored_as(self, tap: str) -> Precision:
        """Returns the type in which the tap was handed to us."""
        return "float32"

    def fed(self, token_ids: Sequence[int], feed: Feed) -> "Backend | None":
        """Returns the backend that shows the taps of a run with this feed, or None if there can be no such run."""
        return self

    def coarser(self) -> list[Rounding]:
        """Returns the ways in which it might round without saying so, finest first."""
        return []

    def rounded(self, rounding: Rounding) -> Self:
        """Returns the same taps, as if they came from an engine that rounds like that."""
        other = copy(self)
        other.rounding = rounding
        other.has_exact_taps = self.has_exact_taps and (rounding.everywhere, rounding.like_ggml) == ("float32", False)
        return other

    def declaring(self, changes: Mapping[str, str]) -> Self:
        """Returns the same taps, read as if the user had `declared` this of them."""
        return self

    def logits_sample(self) -> Sample | None:
        """Returns the part of the logits that the latest pass showed, or None if it showed them all."""
        return None

    def further_logits(self) -> Iterator[Array]:
        """Yields the logits of the next positions, a slab at a time, if the latest pass showed only the first slab."""
        return iter(())

    def forward(
        self,
        token_ids: Sequence[int],
        visit: Visit,
        taps: Collection[str] | None = None,
        start: int | None = None,
    ) -> None:
        """Shows `visit` each of `taps`, or all, as it is computed.

        With `start`, the tokens continue the KV cache, which must hold exactly that many.
        """
        offered = self.taps(cached=start is not None)
        wanted = frozenset(offered if taps is None else taps)
        if unknown := wanted.difference(offered):
            raise InputError(f"the {self.name} backend has no tap {min(unknown)!r} for this model")
        self._require_runnable(token_ids, start)

        def guarded(tap: str, value: Array) -> Array:
            result = visit(tap, value) if tap in wanted else value
            if result is not value and not self.editable:
                raise InputError(f"the {self.name} backend cannot edit {tap}")
            if result.shape != value.shape:
                raise InputError(f"an edit changed the shape of {tap} from {value.shape} to {result.shape}")
            return result

        try:
            self._forward(token_ids, guarded, wanted, start)
        except BaseException:
            # Some blocks may have written to the cache and others not.
            self.reset()
            raise
        if start is not None:
            self._cached_tokens += len(token_ids)

    def trace(
        self,
        token_ids: Sequence[int],
        taps: Collection[str] | None = None,
        edits: Mapping[str, Edit] | None = None,
        start: int | None = None,
    ) -> dict[str, Array]:
        """Returns the taps, each as it is after its own edit."""
        kept = frozenset(self.taps(cached=start is not None) if taps is None else taps)
        trace: dict[str, Array] = {}

        def record(tap: str, value: Array) -> Array:
            if edits and tap in edits:
                value = edits[tap](value)
            if tap in kept:
                trace[tap] = value
            return value

        self.forward(token_ids, record, kept.union(edits or ()), start)
        return trace

    def logits(self, token_ids: Sequence[int], start: int | None = None) -> Array:
        return self.trace(token_ids, ["logits"], start=start)["logits"]

    def reset(self) -> None:
        """Empties the KV cache."""
        self._cached_tokens = 0

    def close(self) -> None:
        self.reset()

    @abstractmethod
    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        """Runs the tokens, and may skip the taps that are not wanted. A `start` of 0 begins a new cache."""

    def _require_runnable(self, token_ids: Sequence[int], start: int | None) -> None:
        if start is not None and not self.has_cache:
            raise InputError(f"the {self.name} backend has no KV cache")
        if start is not None and "logits" not in self.model.graph:
            raise InputError("an encoder takes its whole prompt at once, and has no KV cache")
        if start not in (None, self._cached_tokens):
            raise InputError(f"start position {start} disagrees with the {self._cached_tokens} tokens in the cache")
        if problem := self.model.extent.token_problem(token_ids, start or 0):
            raise InputError(f"the prompt {problem}")
