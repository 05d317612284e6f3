"""Holds the sweep on a device against NumPy, on the first blocks of the very model that is to be swept."""

from collections.abc import Sequence

import numpy as np

from logitproof.ablation.components import Component, select_components
from logitproof.ablation.sweep.engine import sweep
from logitproof.ablation.task import Task
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.streamed.device import Device
from logitproof.formats.stored import Array
from logitproof.graph.numpy_ops import largest
from logitproof.graph.operators import Route, Routed
from logitproof.model.model import NativeModel
from logitproof.results.findings import finding
from logitproof.results.logits import log_probabilities
from logitproof.results.result import CheckResult, verdict_of
from logitproof.results.vectors import cosine_distance
from logitproof.verify.devices import opening_of, operator_parity
from logitproof.verify.tolerances import sweep_profile


def device_parity(model: NativeModel, device_name: str, *, memory: int | None = None) -> CheckResult:
    graph, device, profile = model.graph, Device(device_name, memory=memory), sweep_profile()
    result, (opening, token_ids) = operator_parity(model, device), opening_of(model)
    result.not_checked.append("TF32, which rounds more than any limit here allows.")
    reference, routings = NumpyBackend(opening, "float64"), list(opening.graph.ops(Route))[:1]
    intact = reference.trace(token_ids, [*graph.outputs, *routings])
    firsts = {part.kind: graph.stage_of(part.tap) for part in reversed(opening.graph.parts)}
    parts = [f"blk.{firsts[kind]}.{name}" for kind, name in (("ffn", "ffn"), ("head", "head.0")) if kind in firsts]
    experts = [f"blk.{graph.stage_of(tap)}.expert.{intact[tap][0].argmax()}" for tap in routings]
    branches = select_components(opening.graph, ["blk.0", *parts, *experts])
    found = sweep(opening, Task([token_ids]), branches, device).effects
    ablated = [ablated_outputs(reference, token_ids, branch) for branch in branches]
    measures = {}
    if "logits" in graph:
        expected, logits = log_probabilities(intact["logits"]), np.array([each["logits"] for each in ablated])
        measures = {
            "kl": (found.kl, (np.exp(expected) * (expected - log_probabilities(logits))).sum(axis=2), profile.kl_limit),
            "logit_l2": (found.logit_l2, np.linalg.norm(logits - intact["logits"], axis=2), profile.logprob_limit),
            "top_logprob": (found.top_logprob, expected.max(axis=1), profile.logprob_limit),
        }
    if "pooled" in graph:
        distances = np.array([[cosine_distance(intact["pooled"], each["pooled"])] for each in ablated])
        measures["cosine_distance"] = found.cosine_distance, distances, profile.kl_limit
    for name, (ours, exact, limit) in measures.items():
        # Each token alone may round a KL further than a component's mean may be off.
        gap = np.abs(ours - exact).mean(axis=-1) / (limit + profile.relative_limit * np.abs(exact).mean(axis=-1))
        result.metrics[f"device.{name}.share_of_limit"] = worst = float(gap.max())
        if not worst <= 1:
            detail = f"On {device.name}, {name} is off NumPy's by {worst:.2g} times its limit."
            result.findings.append(finding("engine", "unknown", detail, graph.output))
    result.verdict = verdict_of(result.findings, complete=True)
    result.headline = f"device_parity on {device.name}: {result.verdict}"
    result.summary += [
        f"Swept {len(branches)} components through {opening.extent.layers} "
        f"blocks and the head; the worst value is at {max(result.metrics.values()):.2g} of its limit."
    ]
    return result


def ablated_outputs(reference: NumpyBackend, token_ids: Sequence[int], branch: Component) -> dict[str, Array]:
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
    return {tap: seen[tap] for tap in graph.outputs}
