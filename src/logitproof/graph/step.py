"""A step makes one value, called its tap, from earlier values and from weights."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from logitproof.graph.taps import role_of

Shape = tuple[int, ...]

_LAST_PLACE_OF_FLOAT32 = 2.0**-22


def setting(
    cause: str, label: str, default: Any = MISSING, *, shared: bool = False, rounding: float = _LAST_PLACE_OF_FLOAT32
) -> Any:
    """Declares a field of an operator. `cause` is reported when its value is wrong, and `label` names it in messages.

    All steps of a block that have a `shared` setting have the same value of it. Two floats count as the same if they
    are within `rounding` of each other, relative to their size.
    """
    return field(default=default, metadata={"cause": cause, "label": label, "shared": shared, "rounding": rounding})


@dataclass(frozen=True)
class Mismatch:
    """A setting that differs between two operators."""

    cause: str
    label: str
    wanted: object
    found: object
    changes: Mapping[str, Any]
    """These field values give the wanted operator this difference and no other."""


@dataclass(frozen=True)
class Mistake:
    """Wrong settings with which an engine might run an operator."""

    cause: str
    claim: str
    """Says what such an engine does. In this sentence, `{}` stands for the fitted value."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    fitted: str | None = None
    """Names a setting whose wrong value is fitted, starting from `guesses`."""
    guesses: tuple[float, ...] = ()
    reshapes: bool = False
    """True if the mistake changes the width of the values that later steps read."""


@dataclass(frozen=True, kw_only=True)
class Op:
    """An operator's settings. Its arithmetic is written twice, in `numpy_ops` and in `torch_ops`."""

    barely_rounds: ClassVar[bool] = False
    """True if each output is one addition or product. The next step can then be judged without this tap."""
    is_compound: ClassVar[bool] = False
    """True if it chains several operations, so that an early rounding error can grow by any amount."""
    gives_numbers: ClassVar[bool] = False
    """True if its value holds indices of experts or keys, which no engine rounds."""
    stateful: ClassVar[bool] = False
    """True if it carries state from one call to the next. It then returns both its value and its state."""
    per_head: ClassVar[bool] = False
    """True if its value is `[heads, tokens, keys]` instead of `[tokens, width]`. Its width then counts heads."""

    @property
    def copies(self) -> bool:
        """Says whether it only copies or reorders its inputs."""
        return False

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        """Returns the width of its value, given the widths of its inputs and the shapes of its weights."""
        return inputs[0]

    def for_context(self, tokens: int) -> Self:
        """Returns a copy without the settings that have no effect within that many tokens."""
        return self

    def mistakes(self) -> Iterator[Mistake]:
        return iter(())

    def mismatches(self, found: Self) -> Iterator[Mismatch]:
        """Yields the settings that differ. It compares every field, so a new setting cannot be forgotten."""
        for each in fields(self):
            ours, theirs, about = getattr(self, each.name), getattr(found, each.name), each.metadata
            if each.compare and not _same(ours, theirs, about["rounding"]):
                label, changes = about["label"], {each.name: theirs}
                if isinstance(ours, tuple) and len(ours) == len(theirs):
                    at = int(np.abs(np.subtract(ours, theirs)).argmax())
                    label, ours, theirs = f"{label} {at}", ours[at], theirs[at]
                elif isinstance(ours, tuple):
                    label, ours, theirs = f"The length of the list of {each.name}", len(ours), len(theirs)
                yield Mismatch(about["cause"], label, ours, theirs, changes)

    def shares(self, name: str) -> bool:
        return any(each.name == name and each.metadata.get("shared") for each in fields(self))


def _same(ours: Any, theirs: Any, rounding: float) -> bool:
    if ours == theirs:
        return True
    comparable = ours is not None and theirs is not None and np.shape(ours) == np.shape(theirs)
    return comparable and np.asarray(ours).dtype.kind == "f" and bool(np.allclose(theirs, ours, rtol=rounding, atol=0))


class Copy(Op):
    @property
    def copies(self) -> bool:
        return True


@dataclass(frozen=True)
class Step:
    tap: str
    op: Op
    inputs: tuple[str, ...]
    weights: tuple[str, ...] = ()
    """A weight is named after the tap. A bias appends `.bias`, and an expert's matrix appends its number."""

    @property
    def role(self) -> str:
        return role_of(self.tap)

    @cached_property
    def unbiased_weights(self) -> tuple[str, ...]:
        return tuple(name for name in self.weights if not name.endswith(".bias"))
