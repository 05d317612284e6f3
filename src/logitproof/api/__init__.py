"""The public Python API, which is exactly `__all__`. It needs neither MLflow, Hydra nor DVC, and logs nothing."""

from logitproof.api.checks import (
    Result,
    ablate,
    calibrate,
    conform,
    convert,
    kit,
    quality,
    quantize,
    repair,
    trace,
    verify,
)
from logitproof.api.conformance import assert_conforms, kit_models
from logitproof.api.models import Model, open_model
from logitproof.api.recording import record
from logitproof.errors import LogitproofError
from logitproof.results.findings import Finding

__all__ = [
    "Finding",
    "LogitproofError",
    "Model",
    "Result",
    "ablate",
    "assert_conforms",
    "calibrate",
    "conform",
    "convert",
    "kit",
    "kit_models",
    "open_model",
    "quality",
    "quantize",
    "record",
    "repair",
    "trace",
    "verify",
]
