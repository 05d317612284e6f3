"""Defines the reports that the legs of `verify` return."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from logitproof.engines.probes import Probes
from logitproof.formats.stored import Array
from logitproof.results.comparison import Comparison
from logitproof.results.findings import Differences
from logitproof.results.logits import LogitDistance, describe_logits, logit_distance, logit_metrics
from logitproof.results.vectors import cosine_distance


@dataclass
class LegReport(Differences):
    """Holds what a leg, or a part of one, found and measured. Only the code that makes a report changes it."""

    comparisons: list[Comparison] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    layer_metrics: dict[str, list[float]] = field(default_factory=dict)
    distances: list[LogitDistance] = field(default_factory=list)
    cosine_distances: list[float] = field(default_factory=list)
    """The distance of each prompt's pooled vector."""
    curves: dict[str, dict[str, dict[int, float]]] = field(default_factory=dict)
    judged: bool = True
    """False if the leg had nothing to judge its side against. It can then fail, but not pass."""
    unreached: list[str] = field(default_factory=list)
    """The parts of the model that no prompt came to, for the verdict's own line."""
    pairs: dict[str, str] = field(default_factory=dict)
    """The engine's own name for each value of the reference that it was paired with by value."""

    def add(self, other: Differences) -> None:
        super().add(other)
        if isinstance(other, LegReport):
            self.comparisons += other.comparisons
            self.metrics |= other.metrics
            self.layer_metrics |= other.layer_metrics
            self.distances += other.distances
            self.cosine_distances += other.cosine_distances
            self.curves |= other.curves
            self.judged &= other.judged
            self.unreached += other.unreached
            self.pairs |= other.pairs

    def not_reached(self, part: str, note: str, *, needed: bool = False) -> None:
        """Notes a part of the model that no prompt came to."""
        self.unreached.append(part)
        self.skip(note, needed=needed)

    @property
    def is_only_rounded(self) -> bool:
        """Says whether rounded weights are all that sets the file apart from its source."""
        is_sound = self.complete and all(each.warning for each in self.faults)
        return is_sound and bool(self.metrics.get("file.max_weight_error"))

    def add_curve(self, measure: str, prompt: str, values: Array, positions: Array | None = None) -> None:
        """Keeps the largest value at each position."""
        curve = self.curves.setdefault(measure, {}).setdefault(prompt, {})
        for position, value in zip(range(len(values)) if positions is None else positions, values, strict=True):
            curve[int(position)] = max(float(value), curve.get(int(position), 0.0))

    def add_shares_of_limit(self, comparison: Comparison, positions: Array | None = None) -> None:
        """Adds a tap of the engine to the curve of how near each token comes to its limit."""
        assert comparison.by_position is not None
        shares = comparison.by_position.astype(np.float64) / comparison.limit
        self.add_curve("engine.share_of_limit", comparison.prompt or "", shares, positions)

    def add_distance(self, leg: str, prompt: str, distance: LogitDistance, positions: Array | None = None) -> None:
        self.distances.append(distance)
        self.add_curve(f"{leg}.kl", prompt, distance.kl, positions)

    def add_outputs(
        self, leg: str, prompt: str, expected: Mapping[str, Array], actual: Mapping[str, Array], rows: Array | None
    ) -> None:
        """Takes each side's logits at `rows`, its pooled vector, or both, by tap."""
        if "logits" in actual:
            self.add_distance(leg, prompt, logit_distance(expected["logits"], actual["logits"]), rows)
        if "pooled" in actual:
            self.cosine_distances.append(cosine_distance(expected["pooled"], actual["pooled"]))

    def sum_up_distances(self, leg: str, label: str, against: str) -> None:
        if self.distances:
            self.metrics |= logit_metrics(leg, self.distances)
            self.summary.append(f"{label}: {describe_logits(self.metrics, leg, against)}.")
        if self.cosine_distances:
            largest = self.metrics[f"{leg}.max_cosine_distance"] = max(self.cosine_distances)
            self.summary.append(
                f"{label}: the pooled vectors are within a cosine distance of {largest:.2g} of {against}."
            )


@dataclass(frozen=True)
class PromptOutputs:
    """What a pass of the file has made of one prompt, or of its opening."""

    taps: Mapping[str, Array]
    """The logits and the pooled vector. A prompt that was left out has neither."""
    rows: Array
    """The positions that the logits are of."""


@dataclass(frozen=True)
class Legs:
    file: LegReport
    engine: LegReport
    ran: Probes | None = None
    """The prompts, if any were run."""
    engine_title: str | None = None
    """The name of the engine that they were given to."""


def joined(*parts: Differences) -> LegReport:
    """Returns a new report that holds all the parts."""
    whole = LegReport()
    for part in parts:
        whole.add(part)
    return whole


def inconclusive(what: str) -> LegReport:
    """Returns a report that cannot pass, because `what` was not checked."""
    return LegReport(not_checked=[what], needed=[what])
