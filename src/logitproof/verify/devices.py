"""Holds our PyTorch arithmetic on a device against NumPy, on the first blocks of the very model that is to be run."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import spread_ids
from logitproof.engines.reference import Reference
from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.passes import streamed_outputs
from logitproof.engines.streamed.weights import PackedWeight
from logitproof.engines.torch_backend import TorchBackend
from logitproof.errors import LogitproofError
from logitproof.formats.decoding import decode
from logitproof.model.model import NativeModel
from logitproof.results.findings import finding
from logitproof.results.result import CheckResult
from logitproof.verify.file.forward import compare_free
from logitproof.verify.judges.judge import Judge
from logitproof.verify.judges.spans import spans_of
from logitproof.verify.tolerances import forward_profile

_TOKENS, _ROWS = 24, 64


def opening_of(model: NativeModel) -> tuple[NativeModel, list[int]]:
    """Returns the model cut after its first block of each kind, such as with and without a window, and a prompt."""
    graph = model.graph
    kinds = {tuple(step.op for step in graph.by_stage[layer]): layer for layer in reversed(range(graph.layers))}
    # Where blocks read values from outside them, the number of blocks is part of the shapes.
    depth = graph.layers if graph.carried_taps else min(graph.layers, max(1, *kinds.values()) + 1)
    return model.with_settings(layers=depth), spread_ids(graph.vocab_size, min(_TOKENS, graph.context_length))


def operator_parity(model: NativeModel, device: Device) -> CheckResult:
    """Compares with NumPy the unpacking of each stored type, each step alone, and a whole streamed pass."""
    result, (opening, token_ids) = CheckResult(), opening_of(model)
    of_each_type = {each.stored.type: name for name, each in model.weights.lazy.items() if len(each.shape) == 2}
    for type_name, name in of_each_type.items():
        weight = model.weights.lazy[name]
        exact = decode(weight.stored.raw(slice(_ROWS) if weight.order is None else weight.order[:_ROWS]), type_name)
        unpacked = PackedWeight(weight, device.place, slice(_ROWS)).values().cpu().numpy()
        if not np.array_equal(unpacked, exact, equal_nan=True):
            result.findings.append(finding("engine", "tensor_corrupt", f"It unpacks {type_name} wrongly.", name))

    reference, engine, output = NumpyBackend(opening), TorchBackend(opening, device), opening.graph.output
    with device.computing():
        judge, spans = Judge(engine), spans_of(engine, "", token_ids)
        comparisons = [each for span in spans for each in judge.judge(reference, span)]
    streamed = np.concatenate(list(streamed_outputs(opening, [np.array(token_ids)], device)))
    wanted = reference.trace(token_ids, [output])[output]
    comparisons.append(compare_free(output, "", wanted, streamed, "forward", forward_profile().tap_limit))
    # A damaged weight gives NaN on either side, and says nothing of the device.
    sound = [each for each in comparisons if not each.difference.expected.nan_count]
    result.metrics["device.steps.share_of_limit"] = max((each.share_of_limit for each in sound), default=0.0)
    if wrong := next((each for each in sound if not each.within_limit), None):
        detail = f"On {device.name}, {wrong.tap} differs from NumPy's by {wrong.share_of_limit:.2g} times its limit."
        result.findings.append(finding("engine", "unknown", detail, wrong.tap))
    result.summary.append(f"Unpacked {', '.join(of_each_type)}, and compared {len(sound)} steps with NumPy's.")
    return result


def trusted_device(name: str, model: NativeModel, *, memory: int | None = None) -> Device:
    """Opens the device. A GPU must first compute this model's first blocks as NumPy does."""
    if (device := Device(name, memory=memory)).is_cuda:
        require_passed(operator_parity(model, device))
    return device


def require_passed(parity: CheckResult) -> None:
    if parity.findings:
        raise LogitproofError(f"device_parity failed, so nothing was run. {parity.findings[0].detail}")


@contextmanager
def reference_on(name: str, model: NativeModel) -> Iterator[Reference]:
    with (device := trusted_device(name, model)).computing():
        yield TorchBackend(model, device)
