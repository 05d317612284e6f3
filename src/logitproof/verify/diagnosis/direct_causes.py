"""The causes that an engine's wrong tap shows by itself, with no fault to plant."""

from dataclasses import replace

import numpy as np

from logitproof.engines.base import Backend
from logitproof.engines.reference import Reference
from logitproof.formats.stored import Array
from logitproof.formats.tensor_types import is_quantized
from logitproof.formats.thresholds import threshold
from logitproof.graph.compression import SelectTokens
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Add, Embed, Norm, Product, Route
from logitproof.graph.taps import tap_name
from logitproof.results.comparison import Comparison
from logitproof.verify.diagnosis.catalogue.attention import FLOAT16_MAX
from logitproof.verify.diagnosis.catalogue.shared_keys import lenders
from logitproof.verify.diagnosis.fitting import Target
from logitproof.verify.judges.judge import Judge
from logitproof.verify.judges.spans import Span, rerun


def not_finite(reference: Reference, span: Span, tap: str) -> tuple[str, str]:
    """Returns the cause and the evidence for a tap that has NaN or infinity where the reference has none."""
    peaks: dict[str, float] = {}

    def measured(name: str, value: Array) -> Array:
        peaks[name] = float(np.abs(value, where=np.isfinite(value), out=np.zeros_like(value)).max())
        return value

    rerun(reference, span, lambda call, value: measured(call.step.tap, value), taps=[tap], prepare=measured)
    if beyond := next((name for name, peak in peaks.items() if peak > FLOAT16_MAX), None):
        return "overflow", f"{beyond} reaches {peaks[beyond]:.3g}, which is infinite in float16."
    return "nonfinite", "On the same inputs the reference stays finite, and within float16's range."


def damaged_rows(reference: Reference, judge: Judge, span: Span, wrong: Comparison, target: Target) -> str | None:
    """Returns the evidence if the tap is right except for what a few rows of its weight produce."""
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
    damaged = energy > threshold("diagnosis.damaged_row_energy") * max(np.median(energy), np.median(last_bit))
    if not 0 < damaged.mean() <= threshold("diagnosis.most_damaged_rows"):
        return None
    if not _passes_with(reference, judge, span, tap, np.where(damaged, target.expected, target.actual)):
        return None
    rows = np.unique(span.token_ids[damaged.ravel()]) if axis else np.flatnonzero(damaged)
    return (
        f"Only the outputs of {len(rows)} rows of the weight for {step.tap} are wrong, the first being row {rows[0]}."
    )


def other_weights(reference: Reference, span: Span, tap: str) -> str:
    """Returns a hint if the file is quantized, because a trace of its checkpoint would then look like rounding."""
    model = reference.model
    names = (name for step in span.untapped_steps(model.graph, tap) for name in step.weights if name in model.weights)
    if not any(is_quantized(model.weights.lazy[name].stored.type) for name in names):
        return ""
    return (
        "The file is quantized, so a trace made with the checkpoint's weights would also differ like this. "
        "With --source, such a trace is judged on those weights."
    )


def at_the_first_edge(graph: Graph, span: Span, wrong: Comparison) -> str | None:
    """Returns the evidence if the tap goes wrong just where a step first reads what an earlier call has left."""
    has_state = any(step.op.stateful for step in span.untapped_steps(graph, wrong.tap))
    if not has_state or len(span.chunks) < 2 or wrong.position != span.chunks[0] or wrong.position < 2:
        return None
    return (
        f"The tensor is right for the {wrong.position} tokens of the first call, "
        "and wrong from the first token of the second. None of the known ways to lose a cache reproduces it exactly."
    )


def zeros(reference: Reference, judge: Judge, span: Span, wrong: Comparison, target: Target) -> str | None:
    """Returns the evidence, if the tap has zeros where it should have values, and is right everywhere else."""
    graph, tap, expected, actual = reference.model.graph, wrong.tap, target.expected, target.actual
    # Logits that were brought level with the reference's no longer show their zeros.
    actual = span.taps[tap] if tap == "logits" and span.may_shift_logits else actual
    op, lost = graph[tap].op, (actual == 0) & (expected != 0)
    # Zeros among scores or among the experts' shares are a matter of the mask or of the router.
    if op.per_head or op.gives_numbers or isinstance(op, Route) or not lost.any():
        return None
    if not actual.any():
        from_embedding = graph["embed"] in span.untapped_steps(graph, tap) and len(span.taps) > 1
        if from_embedding and not any(values.any() for values in span.taps.values()):
            return (
                "It is all zeros, as is all that was shown of its block. An embedding that was never loaded does that."
            )
        return "It is all zeros."
    # A norm also gives rows of zeros where its square overflows, which the search tells apart.
    if isinstance(op, Norm) or not _passes_with(reference, judge, span, tap, np.where(lost, expected, actual)):
        return None
    rows, columns = (np.flatnonzero(lost.any(axis=axis)) for axis in (1, 0))
    return (
        f"It is right but for {lost.sum():,} zeros, in {len(rows):,} of its {len(lost):,} rows "
        f"and in {len(columns):,} of its {lost.shape[1]:,} columns from column {columns[0]} on."
    )


def extra_keys(reference: Reference, judge: Judge, span: Span, wrong: Comparison, target: Target) -> str | None:
    """Returns the evidence, if an indexer's selection is right except that it holds further keys."""
    expected, actual = target.expected, target.actual
    if not isinstance(reference.model.graph[wrong.tap].op, SelectTokens):
        return None
    holds_all = np.array(
        [np.isin(ours[ours >= 0], theirs).all() for ours, theirs in zip(expected, actual, strict=True)]
    )
    extra = np.where(holds_all, (actual >= 0).sum(axis=1) - (expected >= 0).sum(axis=1), 0)
    if not (
        extra.any() and _passes_with(reference, judge, span, wrong.tap, np.where(extra[:, None], expected, actual))
    ):
        return None
    return f"For {np.count_nonzero(extra):,} tokens, the engine selects the right keys and up to {extra.max():,} more."


def keys_not_shared(graph: Graph, engine: Backend, span: Span, tap: str) -> tuple[str, bool] | None:
    """Returns what can be said of a block that shares another's keys, and whether the trace proves it."""
    block = graph.stage_of(tap)
    if (lender := lenders(span.untapped_steps(graph, tap)).get(block)) is None:
        return None
    statement = f"Block {block} should attend with the keys and values of block {lender}"
    if own := [name for name in engine.unknown_taps if name in (tap_name(block, "k"), tap_name(block, "v"))]:
        return f"{statement}, but the trace has {own[0]}, so the engine makes its own.", True
    return f"{statement}. An engine that makes its own there would differ from this tensor on.", False


def _passes_with(reference: Reference, judge: Judge, span: Span, tap: str, values: Array) -> bool:
    return judge.judge(reference, replace(span, taps=span.taps | {tap: values}), only=tap)[0].within_limit
