"""A model to look into from Python."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike, fspath
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from logitproof.engines.probes import encode, open_tokenizer
from logitproof.engines.registry import BackendSettings, NumpySettings, PlainSettings, open_backend
from logitproof.errors import InputError
from logitproof.evidence.resolve import resolve_name
from logitproof.formats.prompts import prompt_from
from logitproof.model.subject import Subject
from logitproof.verify.trace import select_taps

TapValues = NDArray[np.floating[Any]]

_REFERENCES: dict[str, BackendSettings] = {
    "numpy": NumpySettings(name="numpy", dtype="float32"),
    "torch": PlainSettings(name="torch"),
}


class Model:
    """`open_model` makes one. Its weights stay on disk, and are never changed."""

    def __init__(self, subject: Subject, source: Subject | None) -> None:
        self._model, self._source = subject.model, source.model if source else None

    @property
    def layers(self) -> int:
        return self._model.extent.layers

    @property
    def taps(self) -> tuple[str, ...]:
        """Names the taps in the order of computation."""
        return self._model.graph.taps()

    def tokenize(self, prompt: str | Sequence[Mapping[str, str]]) -> list[int]:
        """Takes raw text, or messages with `role` and `content`, which go through the chat template."""
        record = prompt if isinstance(prompt, str) else {"messages": [dict(message) for message in prompt]}
        with ExitStack() as stack:
            return encode(prompt_from(record, "prompt"), open_tokenizer(self._model, self._source, stack))[1]

    def trace(
        self,
        prompt: str | Iterable[int],
        *,
        taps: str | Sequence[str] = "logits",
        edits: Mapping[str, Callable[[TapValues], ArrayLike]] | None = None,
        backend: Literal["numpy", "torch"] = "numpy",
    ) -> dict[str, TapValues]:
        """Runs text or token ids, and returns the `taps`, each as it is after its own edit.

        A tap is chosen by its name, its role or a pattern: "blk.0.q", "resid_post", "blk.3.*". An edit is given a copy
        of its tap and returns what replaces it, or anything that broadcasts to that shape.
        """
        if backend not in _REFERENCES:
            raise InputError(f"unknown backend {backend!r}; choose numpy or torch")
        token_ids = self.tokenize(prompt) if isinstance(prompt, str) else checked_token_ids(prompt)
        changes: dict[str, Callable[[TapValues], TapValues]] = {}
        for pattern, edit in (edits or {}).items():
            for tap in select_taps(self.taps, [pattern]):
                if tap in changes:
                    raise InputError(f"two edits match {tap}; make them one function")
                changes[tap] = partial(_edited, tap, edit)
        with open_backend(_REFERENCES[backend], self._model) as runner:
            return runner.trace(token_ids, select_taps(self.taps, [taps] if isinstance(taps, str) else taps), changes)


def open_model(model: str | PathLike[str], *, source: str | PathLike[str] | None = None) -> Model:
    """Opens a model of a native family, by any name that the commands take. `source` only lends its tokenizer."""
    return Model(resolve_name(fspath(model)), None if source is None else resolve_name(fspath(source)))


def checked_token_ids(prompt: Iterable[int]) -> list[int]:
    try:
        return [operator.index(token) for token in prompt]
    except TypeError:
        raise InputError("a prompt is text or one row of integer token ids; `tokenize` takes messages") from None


def _edited(name: str, edit: Callable[[TapValues], ArrayLike], values: TapValues) -> TapValues:
    # NumPy would turn None into NaN.
    if (new := edit(values.copy())) is None:
        raise InputError(f"the edit of {name} returned nothing; it must return the new values")
    try:
        return np.broadcast_to(np.asarray(new, values.dtype), values.shape).copy()
    except ValueError as error:
        raise InputError(f"the edit of {name} must return numbers that fit the shape {values.shape}") from error
