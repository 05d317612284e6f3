"""The causes that an engine's wrong tap shows by itself, with no fault to plant."""

from dataclasses import replace

import numpy as np

from logitproof.engines.base import Reference
from logitproof.formats.stored import Array
from logitproof.graph.taps import role_of
from logitproof.results.comparison import Comparison
from logitproof.verify.diagnosis.catalogue.attention import FLOAT16_MAX
from logitproof.verify.diagnosis.fitting import Target
from logitproof.verify.engine.spans import Judge, Seen, Span, rerun


def not_finite(reference: Reference, span: Span, tap: str) -> tuple[str, str]:
    """The cause and the evidence, for a tap with NaN or infinity where the reference has none."""
    spec, steps = reference.model.spec, span.untapped_steps(reference.model, tap)
    read = {spec.tap_in(spec.stage_of(step), role) for step in steps for role in spec.inputs[role_of(step)]}
    peaks: dict[str, float] = {}

    def meet(name: str, value: Array, _: Seen) -> Array:
        value = value if name == tap else span.carried(name, value)
        if name in steps | read:
            peaks[name] = float(np.abs(value, where=np.isfinite(value), out=np.zeros_like(value)).max())
        return value

    rerun(reference, span, meet, until=tap)
    if beyond := next((name for name, peak in peaks.items() if peak > FLOAT16_MAX), None):
        return "overflow", f"{beyond} reaches {peaks[beyond]:.3g}, which is infinite in float16."
    return "nonfinite", "On the same inputs the reference stays finite, and within float16's range."


def damaged_rows(reference: Reference, judge: Judge, span: Span, wrong: Comparison, target: Target) -> str | None:
    """The evidence, if the tap is right but for what a few rows of its weight produce."""
    spec, tap, role = reference.model.spec, wrong.tap, role_of(wrong.tap)
    # A block's output shows the rows of its last matrix, where that is not normalized first.
    through_stream = (
        role == "resid_post"
        and not spec.post_norms
        and "ffn_out" in map(role_of, span.untapped_steps(reference.model, tap))
    )
    if not (through_stream or role in ("embed", *spec.products, *spec.norms)) or (span.sample and tap == "logits"):
        return None
    axis = int(role == "embed")
    energy = np.square(target.actual - target.expected, dtype=np.float64).sum(axis=axis, keepdims=True)
    damaged = energy > 1e3 * np.median(energy)
    if not 0 < damaged.mean() <= 1 / 4:
        return None
    mended = replace(span, taps=span.taps | {tap: np.where(damaged, target.expected, target.actual)})
    if not judge.judge(reference, mended, only=tap)[0].within_limit:
        return None
    rows = np.unique(span.entering[damaged.ravel()]) if role == "embed" else np.flatnonzero(damaged)
    return f"It is right but for what {len(rows)} of the weight's rows produce, the first being row {rows[0]}."
