"""llama.cpp's quantizer, for whole files and for single rows."""

import pickle
from collections.abc import Sequence

import numpy as np

from logitproof.engines.llamacpp.process import Worker
from logitproof.engines.llamacpp.requests import Quantization
from logitproof.formats.stored import Array
from logitproof.progress import progress_bar

NEED_IMPORTANCE = frozenset({"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS"})
"""llama.cpp makes these types only with an importance matrix."""


class Quantizer(Worker):
    def write(self, request: Quantization) -> None:
        with progress_bar("Quantizing", None):
            self.ask("quantize", payload=pickle.dumps(request))

    def packed(self, rows: Array, type_names: Sequence[str], importance: Array | None) -> list[Array]:
        """Returns the rows' bytes in each type. `importance` has a weight for each column."""
        if importance is None and NEED_IMPORTANCE.intersection(type_names):
            importance = np.ones(rows.shape[1])
        floats = [None if each is None else np.ascontiguousarray(each, np.float32) for each in (rows, importance)]
        packed = self.ask("quantize_rows", payload=pickle.dumps((floats[0], type_names, floats[1])))
        return [np.frombuffer(each, np.uint8).reshape(len(rows), -1) for each in packed]
