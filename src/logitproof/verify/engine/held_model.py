"""Chooses the model that a trace or a server is held to when the file's source is given.

The source defines the model. A GGUF's steps are only llama.cpp's reading of it, which another engine need not share.
The engine's own values show which of the differences between the two it has, so that each is blamed on the right side.
"""

from collections.abc import Collection, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from logitproof.engines.base import Backend
from logitproof.engines.feeds import PLAIN
from logitproof.engines.probes import Probes
from logitproof.engines.reference import Reference
from logitproof.errors import EngineError
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.graph.numpy_ops import NumpyCall
from logitproof.model.model import NativeModel
from logitproof.results.findings import FileFault
from logitproof.verify.file.steps import compare_steps, is_approximation
from logitproof.verify.judges.spans import Span, rerun, spans_of
from logitproof.verify.legs import LegReport

_AS_THE_SOURCE = "Compute this setting as the checkpoint's config states it. No GGUF can record it."
_LEAST_ERROR, _LARGEST_ERROR = 1e-30, 1e30


@dataclass(frozen=True)
class HeldModel:
    model: NativeModel
    shown: frozenset[str] = frozenset()
    """The limits of llama.cpp that the engine surely shares, by cause."""
    absent: frozenset[str] = frozenset()
    """The file's differences from its source that the engine does not share, by cause."""
    notes: list[str] = field(default_factory=list)

    def file_faults(self, file: LegReport, computed: LegReport, engine: Backend) -> list[FileFault]:
        """Returns the file leg's faults as they hold for this engine. Where that leg blames one it means llama.cpp."""
        named = {each.finding.cause for each in computed.faults if not each.warning}
        faults = [self._for_engine(each, engine) for each in file.faults]
        # What the engine leg has found by itself is not told a second time.
        return [x for x in faults if not (x.ops and x.finding.blame == "engine" and x.finding.cause in named)]

    def _for_engine(self, fault: FileFault, engine: Backend) -> FileFault:
        found = fault.finding
        if found.blame != "engine":
            return fault
        if fault.ops and found.cause in self.shown:
            detail = f"{found.detail} The engine's values show that it computes this as llama.cpp does."
            found = replace(found, detail=detail, remedy=found.remedy if engine.is_llamacpp else _AS_THE_SOURCE)
            return replace(fault, finding=found, warning=False)
        is_spared = not engine.is_llamacpp or (fault.ops and found.cause in self.absent)
        return replace(fault, warning=True) if is_spared else fault


def held_model(
    engine: Backend, reference: Reference, source: NativeModel | None, stored: LegReport, probes: Probes
) -> HeldModel:
    """Asks the engine about its longest prompt. `reference` is the file's, and `stored` is the file leg's report."""
    file = reference.model
    if source is None or engine.computes_here:
        return HeldModel(file)
    weights_differ = stored.metrics.get("file.max_weight_error") or any(each.weights for each in stored.faults)
    has_other_weights = engine.may_run_source and bool(weights_differ)
    if not (has_other_weights or compare_steps(source, file)):
        return HeldModel(file)
    token_ids = max((engine.own_prompts or probes.token_ids).values(), key=len)
    # An engine that fails here is judged when it is run again.
    with suppress(EngineError):
        if shown := engine.fed(token_ids, PLAIN):
            with nullcontext() if shown is engine else shown:
                choice = _Choice(shown, reference, source, token_ids)
                return choice.made(stored, is_llamacpp=engine.is_llamacpp, has_other_weights=has_other_weights)
    return HeldModel(file)


class _Choice:
    """A candidate is the source's steps with the file's settings of some causes, and with either side's weights."""

    def __init__(self, shown: Backend, reference: Reference, source: NativeModel, token_ids: Sequence[int]) -> None:
        self._shown, self._reference, self._token_ids = shown, reference, token_ids
        self._source, self._file = source, reference.model
        self._differences = {each.finding.cause: each for each in compare_steps(source, self._file)}
        self._errors = cache(self._measured)

    def made(self, stored: LegReport, *, is_llamacpp: bool, has_other_weights: bool) -> HeldModel:
        every, widths = frozenset(self._differences), (self._source.graph.widths, self._file.graph.widths)
        # The engine's taps were read with the file's widths.
        fixed = {x for x in every if any(widths[0][tap] != widths[1][tap] for tap in self._differences[x].ops)}
        limits = self._limits(stored) - fixed
        starts = [(every, False), (frozenset(fixed), False)]
        if has_other_weights and not fixed:
            starts.append((frozenset(), True))
        causes, own_weights = min(starts, key=lambda start: self._errors(*start).sum())
        shown = set()
        for cause in sorted(every - fixed):
            lead = self._errors(causes - {cause}, own_weights) - self._errors(causes | {cause}, own_weights)
            has_it = bool(lead.sum() > 0)
            if cause in limits:
                # llama-server has each of these limits until it shows otherwise.
                has_it = not _is_sure(-lead) if is_llamacpp else _is_sure(lead)
                shown |= {cause} if _is_sure(lead) else set()
            causes = causes | {cause} if has_it else causes - {cause}
        notes = []
        if own_weights:
            notes.append("The engine has the source's weights and not the file's, so it is judged on those.")
        if absent := every - causes:
            notes.append(f"The engine is held to the source's {' and '.join(sorted(absent))}, and not to the file's.")
        return HeldModel(self._model(causes, own_weights), frozenset(shown), absent, notes)

    def _limits(self, stored: LegReport) -> set[str]:
        """Returns the causes that no GGUF can mend, and that would make an engine wrong."""
        limits = (each for each in stored.faults if each.ops and each.finding.blame == "engine")
        return {each.finding.cause for each in limits if not is_approximation(self._source, each)}

    def _model(self, causes: Collection[str], own_weights: bool) -> NativeModel:
        if not own_weights and self._differences.keys() <= set(causes):
            return self._file
        steps = self._source
        for cause in causes:
            for fault in (each for each in compare_steps(steps, self._file) if each.finding.cause == cause):
                steps = steps.with_ops(fault.ops)
        return steps if own_weights else self._file.with_ops({step.tap: step.op for step in steps.graph.steps})

    def _measured(self, causes: frozenset[str], own_weights: bool) -> Array:
        """Returns each token's errors as a sum of logarithms over the taps, in which every tap counts alike."""
        reference, errors = self._reference.of(self._model(causes, own_weights)), np.zeros(len(self._token_ids))
        with closing(spans_of(self._shown, "", self._token_ids)) as spans:
            for span in spans:
                rerun(reference, span, partial(_add_errors, errors, span), taps=span.taps)
        return errors


@np.errstate(all="ignore")
def _add_errors(errors: Array, span: Span, call: NumpyCall, value: Array) -> Array:
    if (tap := call.step.tap) in span.taps and not call.step.op.per_head:
        expected = span.as_shown(tap, value)
        actual = span.shown(tap, expected)
        gaps = np.where(np.isfinite(expected) | np.isfinite(actual), expected - actual, 0)
        lengths = np.nan_to_num(np.linalg.norm(gaps, axis=1), nan=_LARGEST_ERROR)
        # An exact agreement says no more than one to the last bit does.
        last_bit = np.nan_to_num(np.linalg.norm(np.spacing(actual), axis=1)) + _LEAST_ERROR
        errors[span.rows(tap)] += np.log(np.minimum(lengths + last_bit, _LARGEST_ERROR))
    return span.carried(tap, value)


def _is_sure(lead: Array) -> bool:
    """Says whether the tokens that tell two models apart agree on the first. `lead` is by how much, for each."""
    lead = lead[lead != 0]
    if len(lead) < threshold("held_model.least_tokens"):
        return False
    return bool(lead.mean() > threshold("held_model.sigmas") * lead.std(ddof=1) / len(lead) ** 0.5)
