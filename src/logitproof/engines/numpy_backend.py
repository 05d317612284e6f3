"""The plain reference: the model's steps, run with NumPy's table."""

from logitproof.engines.reference import Reference
from logitproof.graph import numpy_ops


class NumpyBackend(Reference):
    name = "numpy"
    table = numpy_ops.TABLE
