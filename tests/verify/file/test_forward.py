import threading

import pytest

from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.graph.operators import Activate
from logitproof.model.model import open_model
from logitproof.verify.file.forward import compare_passes


def fail(*_):
    raise RuntimeError("half way")


class FailingReference(NumpyBackend):
    table = NumpyBackend.table | {Activate: fail}


def failing_engine(model):
    engine = TransformersBackend(model)
    engine.network.model.layers[0].mlp.act_fn.register_forward_hook(fail)
    return engine


@pytest.mark.parametrize(
    "kinds",
    [
        (TransformersBackend, FailingReference),
        (FailingReference, TransformersBackend),
        (NumpyBackend, failing_engine),
        (failing_engine, NumpyBackend),
    ],
)
def test_a_failure_on_either_side_stops_both(checkpoint, kinds):
    reference, other = (kind(open_model(checkpoint)) for kind in kinds)
    threads, stages = set(threading.enumerate()), []
    with pytest.raises(RuntimeError, match="half way"):
        compare_passes(reference, other, {"ids": [1, 2]}, stages.append, every_tap=True)
    assert (len(stages), set(threading.enumerate()) - threads) == (1, set())
