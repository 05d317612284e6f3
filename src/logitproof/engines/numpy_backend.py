"""The plain reference: the model's steps, run with NumPy's table."""

import numpy as np

from logitproof.engines.reference import Reference
from logitproof.formats.stored import Array
from logitproof.graph import numpy_ops
from logitproof.graph.weights import Weights


class NumpyBackend(Reference):
    name = "numpy"
    table = numpy_ops.TABLE

    def product(self, weights: Weights, name: str, x: Array) -> Array:
        return numpy_ops.multiplied(x, weights, name)

    def column_energy(self, weights: Weights, name: str) -> Array:
        parts = [np.einsum("ij,ij->j", slab, slab, dtype=np.float64) for slab in weights.slabs(name)]
        return np.asarray(np.sum(parts, axis=0))
