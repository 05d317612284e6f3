"""What every way of running a model offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np

from logitproof.errors import InputError
from logitproof.formats.stored import Array
from logitproof.graph.runner import Call, Table, run_steps
from logitproof.graph.step import Step
from logitproof.graph.taps import TOKENS
from logitproof.graph.weights import Weights
from logitproof.model.model import NativeModel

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
    computes_here: ClassVar[bool] = True
    """Whether it runs on this machine's cores while its taps are read."""
    has_exact_taps = True
    """Whether its taps are exactly the numbers that it went on to compute with."""

    def __init__(self, model: NativeModel) -> None:
        self.model = model
        self._cached_tokens = 0

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        return self.model.graph.taps(cached and self.has_cache_taps)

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
        if start is not None and "logits" not in self.model.graph:
            raise InputError("an encoder takes its whole prompt at once, and has no KV cache")
        if start not in (None, self._cached_tokens):
            raise InputError(f"start position {start} disagrees with the {self._cached_tokens} tokens in the cache")
        if problem := self.model.extent.token_problem(token_ids, start or 0):
            raise InputError(f"the prompt {problem}")


class Reference(Backend):
    """A backend of our own, which runs the model's steps with one table of arithmetic, and takes edits."""

    editable = has_cache = has_cache_taps = True
    table: ClassVar[Table]

    def __init__(self, model: NativeModel, dtype: str = "float32") -> None:
        super().__init__(model)
        self._dtype = np.dtype(dtype)
        self._states: dict[str, Any] = {}

    def reset(self) -> None:
        super().reset()
        self._states.clear()

    def run(
        self,
        steps: Sequence[Step],
        weights: Weights,
        values: dict[str, Array],
        positions: Array,
        visit: Callable[[Call[Weights], Array], Array],
        states: dict[str, Any] | None = None,
    ) -> dict[str, Array]:
        """Runs one stage's steps on `values`, and returns the values that later stages read."""

        def typed(call: Call[Weights], value: Array) -> Array:
            return visit(call, value.astype(self._dtype, copy=False)).astype(self._dtype, copy=False)

        values = dict(values)
        # NaN and infinity are results to report, not warnings to print.
        with np.errstate(all="ignore"):
            run_steps(steps, self.table, weights, values, positions, states, typed)
        return {tap: values[tap] for tap in self.model.graph.live_after[steps[-1].tap]}

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        values, positions = {TOKENS: np.asarray(token_ids)}, np.arange(len(token_ids)) + (start or 0)
        states = None if start is None else self._states
        for steps in self.model.graph.by_stage.values():
            values = self.run(
                steps, self.model.weights, values, positions, lambda call, x: visit(call.step.tap, x), states
            )
