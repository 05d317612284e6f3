"""llama.cpp replaces some operators with near ones, whatever the file says. docs/reference/families.md lists them."""

import math
from dataclasses import replace

from logitproof.graph.operators import Activate, Norm
from logitproof.graph.rope import single
from logitproof.graph.scans import DeltaRule
from logitproof.graph.step import Op

_LARGEST_USUAL_EPSILON = single(1e-5)


def is_gelu_by_tanh(wanted: Op, found: Op) -> bool:
    return (wanted, found) == (Activate(function="gelu_erf"), Activate(function="gelu_tanh"))


def has_near_epsilon(wanted: Norm | DeltaRule, found: Op) -> bool:
    """Accepts llama.cpp's use of the other norms' epsilon where transformers has a fixed one."""
    epsilon = getattr(found, "epsilon", math.inf)
    return epsilon <= _LARGEST_USUAL_EPSILON and replace(wanted, epsilon=epsilon) == found
