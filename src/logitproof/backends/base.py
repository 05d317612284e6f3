"""What every way of running a model offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar, Literal, Self

from logitproof.errors import InputError
from logitproof.formats.stored import Array
from logitproof.model.model import Model
from logitproof.model.taps import tap_names

Visit = Callable[[str, Array], Array]
"""Sees a tap, and returns it or what replaces it. It never changes the array in place."""
Edit = Callable[[Array], Array]
Precision = Literal["float32", "float16", "bfloat16", "int8_block32", "int8_block256"]
"""How a step rounds its inputs. Each has a profile in `conf/tolerance/`."""


class Backend(ABC):
    name: ClassVar[str]
    editable: ClassVar[bool] = False
    has_cache: ClassVar[bool] = False
    has_cache_taps: ClassVar[bool] = False
    taps_change_graph: ClassVar[bool] = False
    """Whether reading taps makes it run other kernels than it would for a user."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._cached_tokens = 0

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        return tap_names(self.model.spec.layers, cached and self.has_cache_taps)

    def precision(self, tap: str) -> Precision:
        return "float32"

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
        """The taps, each as it is after its own edit."""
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        """May skip the taps that are not wanted. A `start` of 0 begins a new cache."""

    def _require_runnable(self, token_ids: Sequence[int], start: int | None) -> None:
        if start is not None and not self.has_cache:
            raise InputError(f"the {self.name} backend has no KV cache")
        if start not in (None, self._cached_tokens):
            raise InputError(f"start position {start} disagrees with the {self._cached_tokens} tokens in the cache")
        if problem := self.model.spec.token_problem(token_ids, start or 0):
            raise InputError(f"the prompt {problem}")
