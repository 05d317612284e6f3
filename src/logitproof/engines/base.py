"""What every way of running a model offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np

from logitproof.errors import InputError
from logitproof.formats.stored import Array
from logitproof.model.model import Model

Visit = Callable[[str, Array], Array]
"""Sees a tap, and returns it or what replaces it. It never changes the array in place."""
Edit = Callable[[Array], Array]
Precision = Literal["float32", "float16", "bfloat16", "int8_block32", "int8_block256"]
"""How a step rounds its inputs. Each has a profile in `conf/tolerance/`."""


@dataclass(frozen=True)
class Sample:
    """The part of the logits that an engine shows, where it does not show all."""

    positions: Array
    token_ids: Array | None = None
    """For each position, the tokens whose log-probabilities are shown instead of all logits."""


class Backend(ABC):
    name: ClassVar[str]
    editable: ClassVar[bool] = False
    has_cache: ClassVar[bool] = False
    has_cache_taps: ClassVar[bool] = False
    taps_change_graph: ClassVar[bool] = False
    """Whether reading taps makes it run other kernels than it would for a user."""
    shows_each_step: ClassVar[bool] = True
    """Whether its taps are exactly what it computed with, and close enough together to be judged step by step."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._cached_tokens = 0

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        return self.model.spec.taps(cached and self.has_cache_taps)

    def precision(self, tap: str) -> Precision:
        return "float32"

    def logits_sample(self) -> Sample | None:
        """Of the latest pass."""
        return None

    def limits(self) -> list[str]:
        """What a pass of this engine does not cover, besides longer prompts."""
        return ["The engine's cached decoding and its other kernels."]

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


class Reference(Backend):
    """A backend of our own, which takes edits and can run one stage alone."""

    editable = True

    @abstractmethod
    def run_stage(self, stage: int, entering: Array, visit: Visit, start: int | None = None) -> Array:
        """Takes token ids or the residual stream, shows `visit` every tap, and returns the last."""

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        values = np.asarray(token_ids)
        for stage in self.model.spec.stages:
            values = self.run_stage(stage, values, visit, start)
