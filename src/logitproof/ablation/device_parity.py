"""Holds the sweep on a device against NumPy, on the first blocks of the very model that is to be swept."""

from collections.abc import Sequence

import numpy as np

from logitproof.ablation.components import Component, select_components
from logitproof.ablation.sweep.device import Device
from logitproof.ablation.sweep.engine import sweep
from logitproof.ablation.sweep.matrices import PackedWeight
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import spread_ids
from logitproof.formats.stored import Array
from logitproof.graph.numpy_ops import largest
from logitproof.graph.operators import Route, Routed
from logitproof.model.model import NativeModel
from logitproof.results.findings import finding
from logitproof.results.logits import log_probabilities
from logitproof.results.result import CheckResult, verdict_of
from logitproof.verify.tolerances import sweep_profile

_TOKENS, _ROWS = 24, 64


def device_parity(model: NativeModel, device_name: str, budget: int | None = None) -> CheckResult:
    graph, device, profile = model.graph, Device(device_name), sweep_profile()
    result = CheckResult(not_checked=["TF32, which rounds more than any limit here allows."])
    of_each_type = {each.stored.type: name for name, each in model.weights.lazy.items() if len(each.shape) == 2}
    for type_name, name in of_each_type.items():
        unpacked = PackedWeight(model.weights, name, device.place, slice(_ROWS)).values().cpu().numpy()
        if not np.array_equal(unpacked, model.weights.lazy[name].rows(slice(_ROWS)), equal_nan=True):
            result.findings.append(finding("engine", "tensor_corrupt", f"It unpacks {type_name} wrongly.", name))

    # Far enough to reach a block of each kind, such as one with a window and one without.
    kinds = {tuple(step.op for step in graph.by_stage[layer]): layer for layer in reversed(range(graph.layers))}
    opening = model.with_settings(layers=min(graph.layers, max(1, *kinds.values()) + 1))
    token_ids = spread_ids(graph.vocab_size, min(_TOKENS, graph.context_length))
    reference, routings = NumpyBackend(opening, "float64"), list(opening.graph.ops(Route))[:1]
    intact = reference.trace(token_ids, ["logits", *routings])
    heads = [f"blk.{graph.stage_of(part.tap)}.head.0" for part in opening.graph.parts if part.kind == "head"]
    experts = [f"blk.{graph.stage_of(tap)}.expert.{intact[tap][0].argmax()}" for tap in routings]
    branches = select_components(opening.graph, ["blk.0", "blk.0.ffn", *heads[:1], *experts])
    found = sweep(opening, [token_ids], branches, device, budget=budget).effects

    expected = log_probabilities(intact["logits"])
    ablated = np.array([_ablated_logits(reference, token_ids, branch) for branch in branches])
    kl = (np.exp(expected) * (expected - log_probabilities(ablated))).sum(axis=2)
    measures = {
        "kl": (found.kl, kl, profile.kl_limit),
        "logit_l2": (found.logit_l2, np.linalg.norm(ablated - intact["logits"], axis=2), profile.logprob_limit),
        "top_logprob": (found.top_logprob, expected.max(axis=1), profile.logprob_limit),
    }
    for name, (ours, exact, limit) in measures.items():
        # Each token alone may round a KL further than a component's mean may be off.
        gap = np.abs(ours - exact).mean(axis=-1) / (limit + profile.relative_limit * np.abs(exact).mean(axis=-1))
        result.metrics[f"device.{name}.share_of_limit"] = worst = float(gap.max())
        if not worst <= 1:
            detail = f"On {device.name}, {name} is off NumPy's by {worst:.2g} times its limit."
            result.findings.append(finding("engine", "unknown", detail, "logits"))
    result.verdict = verdict_of(result.findings, complete=True)
    result.headline = f"device_parity on {device.name}: {result.verdict}"
    result.summary = [
        f"Unpacked {', '.join(of_each_type)}, and swept {len(branches)} components through {opening.extent.layers} "
        f"blocks and the head; the worst value is at {max(result.metrics.values()):.2g} of its limit."
    ]
    return result


def _ablated_logits(reference: NumpyBackend, token_ids: Sequence[int], branch: Component) -> Array:
    graph, seen = reference.model.graph, {}

    def visit(tap: str, values: Array) -> Array:
        seen[tap] = values = values.copy()
        for site in (site for site in branch.sites if site.tap == tap):
            reader = graph.readers[tap][0]
            if isinstance(reader.op, Routed):
                chosen = largest(seen[reader.inputs[1]], reader.op.used)
                values.reshape(*chosen.shape, -1)[chosen == site.index] = 0
            else:
                count = next(part.count or 1 for part in graph.parts if part.tap == tap)
                values.reshape(len(values), count, -1)[:, site.index] = 0
        return values

    reference.forward(token_ids, visit)
    return seen["logits"]
