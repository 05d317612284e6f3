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
    """A field of an operator, with the cause that a wrong value has and the field's name in a message.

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
    """What gives the wanted operator this difference and no other."""


@dataclass(frozen=True)
class Mistake:
    """Wrong settings with which an engine might run an operator."""

    cause: str
    claim: str
    """What such an engine does, as a sentence in which `{}` is the fitted value."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    fitted: str | None = None
    """A setting whose wrong value is to be fitted, starting from `guesses`."""
    guesses: tuple[float, ...] = ()
    reshapes: bool = False
    """Whether the values of later steps then have another width."""


@dataclass(frozen=True, kw_only=True)
class Op:
    """An operator's settings. Its arithmetic is written twice, in `numpy_ops` and in `torch_ops`."""

    barely_rounds: ClassVar[bool] = False
    """Whether it makes each number by one addition or product, so that the next step can be judged without it."""
    is_compound: ClassVar[bool] = False
    """Whether it is a chain of operations, in which an early rounding may be amplified by any amount."""
    gives_numbers: ClassVar[bool] = False
    """Whether its value numbers some experts or keys, so that no engine rounds it."""
    stateful: ClassVar[bool] = False
    """Whether it carries something from one call's tokens to the next's. It then returns its value and its state."""
    per_head: ClassVar[bool] = False
    """Whether its value is `[heads, tokens, keys]`, with the heads as its width, and not `[tokens, width]`."""

    @property
    def copies(self) -> bool:
        """Whether it only moves its inputs' numbers."""
        return False

    def width(self, inputs: Sequence[int], weights: Sequence[Shape]) -> int:
        """Of its value, given the widths of its inputs and the shapes of its weights."""
        return inputs[0]

    def for_context(self, tokens: int) -> Self:
        """Without the settings that change nothing within that many tokens."""
        return self

    def mistakes(self) -> Iterator[Mistake]:
        return iter(())

    def mismatches(self, found: Self) -> Iterator[Mismatch]:
        """Every field is compared, so a new setting cannot be forgotten."""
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
    """Each is named after the tap. A bias adds `.bias` to that, and an expert its number."""

    @property
    def role(self) -> str:
        return role_of(self.tap)

    @cached_property
    def unbiased_weights(self) -> tuple[str, ...]:
        return tuple(name for name in self.weights if not name.endswith(".bias"))
