import threading

import pytest

from logitproof.engines.lockstep import lockstep
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.graph.operators import Activate
from logitproof.model.model import open_model


def fail(*_):
    raise RuntimeError("half way")


class Failing(NumpyBackend):
    table = NumpyBackend.table | {Activate: fail}


@pytest.mark.parametrize("kinds", [(NumpyBackend, Failing), (Failing, NumpyBackend)])
def test_a_failure_on_either_side_stops_both(checkpoint, kinds):
    reference, other = (kind(open_model(checkpoint)) for kind in kinds)
    threads = threading.active_count()
    met = []
    with pytest.raises(RuntimeError, match="half way"):
        lockstep(reference, other, [1, 2], other.taps(), lambda tap, ours, _: met.append(tap) or ours)
    assert (met[-1], threading.active_count()) == ("blk.0.up", threads)
