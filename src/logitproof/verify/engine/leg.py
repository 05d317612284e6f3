"""The engine leg of `verify`: it gives an engine the prompts in several ways, and has a reference judge each run."""

from collections.abc import Mapping, Sequence

from logitproof.engines.probes import Probes
from logitproof.progress import Advance
from logitproof.verify.engine.coverage import Boundary, coverage, unreached
from logitproof.verify.engine.pairs import describe_pairs, with_own_name
from logitproof.verify.engine.references.base import EngineRun, Outputs, ReferenceModel
from logitproof.verify.engine.summary import summarized
from logitproof.verify.legs import LegReport, inconclusive, joined

_LATE_TOKENS = 24


class EngineLeg:
    def __init__(self, reference: ReferenceModel, boundaries: Sequence[Boundary], probes: Probes) -> None:
        self.reference, self.engine, self.boundaries, self.probes = reference, reference.engine, boundaries, probes
        self._prompts: dict[str, list[int]] = {}
        self._last_position = 0

    def run(self, prompts: Mapping[str, list[int]], advance: Advance, known: Outputs | None = None) -> None:
        """Gives the engine each prompt in the plain way."""
        for runs in self._batches([EngineRun(*each) for each in prompts.items()]):
            if self.reference.crash or "wrong_model" in self.reference.causes():
                return
            self._prompts |= {each.prompt: each.token_ids for each in runs}
            self._judge(runs, advance, known or {})

    def run_other_ways(self) -> None:
        """Gives the engine the opening of the longest prompt in each of its feeds, unless a fault is already known."""
        reference = self.reference
        while not reference.crash and reference.review():
            self.run(self._prompts, lambda _: None)
        prompt, token_ids = max(self._prompts.items(), key=lambda item: len(item[1]))
        feeds = self.engine.feeds(len(token_ids))
        for each in unreached(self.boundaries, len(token_ids), self._last_position):
            count = min(_LATE_TOKENS, len(token_ids), self.engine.model.extent.context_length - each.position)
            if not each.counts_keys and (late := self.engine.starting_at(each.position, count)):
                feeds.append(late)
        for runs in self._batches([EngineRun(f"{prompt}, {x.label}", x.opening(token_ids), x) for x in feeds]):
            if reference.crash or reference.causes():
                reference.seen.skip("The engine's cached decoding and other kernels, because a fault was found first.")
                return
            for run in self._judge(runs, lambda _: None, {}):
                reference.seen.summary.append(
                    f"The engine was also judged on the opening of {prompt!r}, {run.feed.label}."
                )
            if not reference.crash and reference.review_feeds():
                self.run(self._prompts, lambda _: None)
                self.run_other_ways()
                return

    def report(self, file: LegReport) -> LegReport:
        """Sums up the runs. `file` is the file leg's report, whose findings are not repeated here."""
        engine, reference = self.engine, self.reference
        prompts = [each[: engine.reach] for each in self._prompts.values()]
        last_position = self._last_position if engine.reach is None else min(self._last_position, engine.reach - 1)
        report = joined(
            *map(inconclusive, engine.gaps()),
            summarized(reference.seen, f"{reference.compares} of {engine.name}", engine.name, reference.name),
            coverage(self.boundaries, prompts, last_position, self.probes),
        )
        report.add(reference.findings(file, report.metrics.get("engine.mean_kl")))
        report.add(reference.experts.report())
        report.add(describe_pairs(engine.pairs, listed=True))
        report.faults = [with_own_name(each, engine.pairs) for each in report.faults]
        # An engine may refuse a file that is already known to be wrong.
        if reference.crash and (report.comparisons or not file.failed()):
            report.fail(reference.crash)
        report.not_checked += engine.limits()
        report.skip(f"The engine at token positions from {last_position + 1} on, which no prompt reached.")
        return report

    def _batches(self, runs: list[EngineRun]) -> list[list[EngineRun]]:
        return [runs] if self.reference.takes_runs_together and runs else [[each] for each in runs]

    def _judge(self, runs: Sequence[EngineRun], advance: Advance, known: Outputs) -> list[EngineRun]:
        ended, positions = self.reference.judge(runs, advance, known), self.engine.positions
        for run in ended:
            last = run.feed.start + len(run.token_ids) - 1 if positions is None else int(positions[-1])
            self._last_position = max(self._last_position, last)
        return ended
