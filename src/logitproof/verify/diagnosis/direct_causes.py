"""The causes that an engine's wrong tap shows by itself, with no fault to plant."""

from dataclasses import replace

import numpy as np

from logitproof.engines.base import Backend
from logitproof.engines.reference import Reference
from logitproof.formats.stored import Array
from logitproof.formats.tensor_types import is_quantized
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Add, Embed, Product
from logitproof.results.comparison import Comparison
from logitproof.verify.diagnosis.catalogue.attention import FLOAT16_MAX
from logitproof.verify.diagnosis.fitting import Target
from logitproof.verify.engine.judge import Judge
from logitproof.verify.engine.spans import Span, rerun


def not_finite(reference: Reference, span: Span, tap: str) -> tuple[str, str]:
    """The cause and the evidence, for a tap with NaN or infinity where the reference has none."""
    peaks: dict[str, float] = {}

    def measured(name: str, value: Array) -> Array:
        peaks[name] = float(np.abs(value, where=np.isfinite(value), out=np.zeros_like(value)).max())
        return value

    rerun(reference, span, lambda call, value: measured(call.step.tap, value), taps=[tap], prepare=measured)
    if beyond := next((name for name, peak in peaks.items() if peak > FLOAT16_MAX), None):
        return "overflow", f"{beyond} reaches {peaks[beyond]:.3g}, which is infinite in float16."
    return "nonfinite", "On the same inputs the reference stays finite, and within float16's range."


def damaged_rows(reference: Reference, judge: Judge, span: Span, wrong: Comparison, target: Target) -> str | None:
    """The evidence, if the tap is right but for what a few rows of its weight produce."""
    graph, tap = reference.model.graph, wrong.tap
    step, untapped = graph[tap], span.untapped_steps(graph, tap)
    # A sum shows the rows of its last matrix, where that is not normalized first.
    while isinstance(step.op, Add) and graph[step.inputs[1]] in untapped:
        step = graph[step.inputs[1]]
    shows_rows = isinstance(step.op, Product) or (step.tap == tap and step.unbiased_weights)
    if not shows_rows or (span.sample and tap == "logits"):
        return None
    axis = int(isinstance(step.op, Embed))
    energy = np.square(target.actual - target.expected, dtype=np.float64).sum(axis=axis, keepdims=True)
    # Most rows may agree to the last bit, and the others are not damaged for being rounded otherwise.
    last_bit = np.square(np.spacing(target.expected), dtype=np.float64).sum(axis=axis, keepdims=True)
    damaged = energy > 1e3 * max(np.median(energy), np.median(last_bit))
    if not 0 < damaged.mean() <= 1 / 4:
        return None
    mended = replace(span, taps=span.taps | {tap: np.where(damaged, target.expected, target.actual)})
    if not judge.judge(reference, mended, only=tap)[0].within_limit:
        return None
    rows = np.unique(span.token_ids[damaged.ravel()]) if axis else np.flatnonzero(damaged)
    return (
        f"Only the outputs of {len(rows)} rows of the weight for {step.tap} are wrong, the first being row {rows[0]}."
    )


def other_weights(reference: Reference, span: Span, tap: str) -> str:
    """A trace of the checkpoint is easily held against a quantized file, and then looks like rounding."""
    model = reference.model
    names = (name for step in span.untapped_steps(model.graph, tap) for name in step.weights if name in model.weights)
    if not any(is_quantized(model.weights.lazy[name].stored.type) for name in names):
        return ""
    return "The file is quantized, so a trace made with the checkpoint's weights would also differ like this."


def at_the_first_edge(graph: Graph, span: Span, wrong: Comparison) -> str | None:
    """The evidence, if the tap goes wrong just where a step first reads what an earlier call has left."""
    has_state = any(step.op.stateful for step in span.untapped_steps(graph, wrong.tap))
    if not has_state or len(span.chunks) < 2 or wrong.position != span.chunks[0] or wrong.position < 2:
        return None
    return (
        f"The tensor is right for the {wrong.position} tokens of the first call, "
        "and wrong from the first token of the second. None of the known ways to lose a cache reproduces it exactly."
    )


def undeclared_rounding(reference: Reference, engine: Backend, span: Span, tap: str) -> list[str]:
    """The finest cache type and the finest precision with each of which the tap would pass, as declarations."""
    found: dict[str, str] = {}
    for rounding in engine.coarser():
        key, value = (
            "precision",
            str("ggml" if rounding.like_ggml != engine.rounding.like_ggml else rounding.everywhere),
        )
        if replace(rounding, cache_type=engine.rounding.cache_type) == engine.rounding:
            key, value = "cache_type", rounding.cache_type
        if key not in found and Judge(engine.rounded(rounding)).judge(reference, span, only=tap)[0].within_limit:
            found[key] = value
    return [f"`{key}: {value}`" for key, value in found.items()]
