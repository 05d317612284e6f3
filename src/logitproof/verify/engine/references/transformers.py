"""Holds an engine to transformers on the file's own weights, at every value that both of them compute."""

import re
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import cycle, islice

from logitproof.engines.any_family.network import LazyNetwork
from logitproof.engines.any_family.pairing import Pair, PairSearch
from logitproof.engines.any_family.watched import WatchedNetwork
from logitproof.engines.engine import ValueEngine
from logitproof.engines.executor import run_to_end
from logitproof.engines.feeds import PLAIN
from logitproof.formats.thresholds import threshold
from logitproof.progress import Advance
from logitproof.results.causes import key_remedy
from logitproof.results.findings import FileFault, finding
from logitproof.verify.by_value.blame import faults_of, stated_keys, where
from logitproof.verify.by_value.declared import differing_settings
from logitproof.verify.by_value.failure import Failure, judged_stages
from logitproof.verify.by_value.guess import with_guesses
from logitproof.verify.by_value.judge import JudgedStage, ValueJudge
from logitproof.verify.by_value.search import Guesses, reproduce
from logitproof.verify.by_value.tensor_guesses import TensorGuesses
from logitproof.verify.engine.pairs import describe_pairs
from logitproof.verify.engine.references.base import EngineRun, Outputs, ReferenceModel
from logitproof.verify.engine.summary import doubts
from logitproof.verify.legs import LegReport, joined

_PAIRING_LENGTHS = (37, 41, 43, 47, 31, 29, 23, 19, 17, 13, 11, 7)
"""The prompt that finds the pairs has one of these lengths, so that no other axis is taken for the tokens'."""


class TransformersReference(ReferenceModel):
    engine: ValueEngine
    name = "transformers"
    compares = "values"

    def __init__(
        self, engine: ValueEngine, network: WatchedNetwork, tensors: TensorGuesses, allow: Collection[str]
    ) -> None:
        """`network` has the longest prompt, from which the one that finds the pairs is made."""
        super().__init__(engine)
        self.takes_runs_together = network.network.is_large
        self._network, self._tensors, self._allow = network, tensors, allow
        self._adopted = LegReport()
        """The harmless or allowed differences that transformers has been given, so that they hide no other."""
        self._begin()

    def judge(self, runs: Sequence[EngineRun], advance: Advance, known: Outputs) -> list[EngineRun]:
        while not (self._has_paired or self.crash):
            with self.catching_a_crash((first := self._pairing_run()).prompt):
                self._find_pairs(first, advance if self.engine.own_prompts else lambda _: None)
                self.review()
        if self.engine.own_prompts:
            return list(runs)
        with ExitStack() as stack:
            passes: dict[EngineRun, Generator[None]] = {}
            for run in runs:
                with self.catching_a_crash(run.prompt):
                    if not self.crash:
                        judge = stack.enter_context(self._judging(run, {each.name for each in self._pairs.values()}))
                        passes[run] = self._judged(judge, None, advance, is_measured=run.feed == PLAIN)
            if self.takes_runs_together:
                # The engine loads again when it is next needed, and its memory is free until then.
                self.engine.close()
            run_to_end(passes, [self._network.network.cache])
        return list(passes)

    def causes(self) -> set[str]:
        return {"unknown"} if self._failures else set()

    def review(self) -> bool:
        """Explains the first failure of each kind of site."""
        failures = {kind: each for kind, each in self._failures.items() if kind not in self._reviewed}
        for kind in sorted(failures, key=lambda kind: (failures[kind].stages[-1].stage, len(failures[kind].sites))):
            self._reviewed.add(kind)
            if len(self._reviewed) <= threshold("diagnosis.most_faults") and self._explain(failures[kind]):
                return True
        return False

    def findings(self, file: LegReport, kl: float | None) -> LegReport:
        report, network = joined(self._adopted), self._network.network
        report.add(doubts(self.seen.comparisons, self.engine.rounding))
        report.add(self._described)
        if self._reviewed:
            report.inconclusive("The values that differ, for any second fault behind the first.")
        elif failure := next(iter(self._failures.values()), None):
            detail = f"The engine is right on a prompt in one call. {where(self.engine, failure)}"
            report.fail(finding("engine", "unknown", detail, failure.place, failure.comparison.position))
        if self.engine.is_llamacpp and self._has_paired and not self.seen.faults:
            report.add(self._unseen_settings(network, {each.finding.cause for each in report.faults}))
        return report

    def file_leg(self, file: LegReport, engine_leg: LegReport) -> LegReport:
        """An engine's fault that has no name may yet be the file's."""
        if any(each.finding.cause == "unknown" for each in self.seen.faults):
            file = joined(file)
            file.inconclusive("Whether the file has a share in the difference, because its cause was not found.")
        return file

    def _begin(self) -> None:
        self.seen, self._described, self._has_paired = LegReport(), LegReport(), False
        self._pairs: dict[str, Pair] = {}
        self._failures: dict[str, Failure] = {}
        """The first failure of each kind of site, whatever its block."""
        self._reviewed: set[str] = set()
        self._reproductions: list[Guesses] = []

    def _pairing_run(self) -> EngineRun:
        if self.engine.own_prompts:
            return EngineRun(*next(iter(self.engine.own_prompts.items())))
        sizes = {size for each in self._network.network.parameters.values() for size in each.shape}
        fitting = [each for each in _PAIRING_LENGTHS if each <= self.engine.model.extent.context_length]
        count = next((each for each in fitting if all(size % each for size in sizes)), next(iter(fitting), 1))
        return EngineRun(f"the first {count} tokens", list(islice(cycle(self._network.token_ids), count)))

    def _find_pairs(self, run: EngineRun, advance: Advance) -> None:
        """Pairs each stage's values, and judges them."""
        tap, is_trace = self._network.readout.tap, bool(self.engine.own_prompts)
        with self._judging(run, None) as judge:
            network, shown = judge.reference, judge.shown
            known = {tap: Pair(tap, network.stages[-1])} if tap in shown.values else {}
            search = PairSearch(network, shown, len(run.token_ids), known)
            self._pairs, self._has_paired = search.pairs, True
            run_to_end({run: self._judged(judge, search, advance, is_measured=is_trace)}, [network.network.cache])
        pairs = {network.network.site_in_words(site): pair.name for site, pair in self._pairs.items()}
        self._described = describe_pairs(pairs, listed=is_trace, left=search.unpaired if is_trace else ())
        if unseen := set(network.stages[:-1]) - {each.stage for each in self._pairs.values()}:
            self._described.skip(f"{len(unseen)} blocks on their own: the engine shows none of their values.")

    @contextmanager
    def _judging(self, run: EngineRun, names: Collection[str] | None) -> Iterator[ValueJudge]:
        with closing(self.engine.show_values(run.token_ids, run.feed, names)) as shown:
            for block, (count, chosen) in shown.experts.items():
                self.experts.add(block, count, chosen)
            network = replace(self._network, token_ids=run.token_ids, output_rows=shown.output_rows)
            yield ValueJudge(network, shown, run.prompt)

    def _judged(
        self, judge: ValueJudge, search: PairSearch | None, advance: Advance, *, is_measured: bool
    ) -> Generator[None]:
        """If it `is_measured`, a pass that takes nothing from the engine runs too, and their results are compared."""
        network, free = judge.reference, None
        for stage, failures in judged_stages(judge, self._pairs, search):
            self._take(judge, stage, failures)
            if is_measured:
                free = network.run(stage.stage, free, lambda *_: None)
            advance(len(network.token_ids))
            yield
        if (tap := network.readout.tap) not in stage.comparisons:
            self.seen.inconclusive(f"The model's result on {judge.prompt!r}: the engine shows no {tap} of its size.")
        elif free:
            sides = network.result(free), stage.values[self._pairs[tap].name]
            ours, theirs = ({tap: each[:, : min(x.shape[1] for x in sides)]} for each in sides)
            self.seen.add_outputs("engine", judge.prompt, ours, theirs, judge.shown.output_rows)

    def _explain(self, failure: Failure) -> bool:
        """Adds the failure's findings. Returns True if transformers has adopted its cause, and all starts anew."""
        with self._network.network.cache.for_one_block():
            tensors = replace(self._tensors, network=self._network.network)
            found = reproduce(failure, tensors, stated_keys(self.engine), self._reproductions)
            if found and found.is_repeated:
                return False
            faults = list(faults_of(self.engine, failure, found))
        is_tolerated = all(each.warning or each.finding.cause in self._allow for each in faults)
        if found and is_tolerated and len(self._adopted.faults) < threshold("diagnosis.most_faults"):
            self._adopted.faults += faults
            self._network = with_guesses(self._network, found.guesses)
            self._begin()
            return True
        self._reproductions += [found.guesses] if found else []
        causes = {each.finding.cause for each in self.seen.faults}
        self.seen.faults += [each for each in faults if each.finding.cause not in causes]
        return False

    def _take(self, judge: ValueJudge, stage: JudgedStage, failures: Sequence[Failure]) -> None:
        for site, each in stage.comparisons.items():
            assert each.by_position is not None
            self.seen.comparisons.append(each)
            self.seen.add_shares_of_limit(each, judge.rows(site, len(each.by_position)))
        for failure in failures:
            kept = self._failures.setdefault(kind := re.sub(r"\d+", "", failure.site), failure)
            if failure.stages[-1].stage < kept.stages[-1].stage:
                self._failures[kind] = failure

    def _unseen_settings(self, network: LazyNetwork, causes: set[str]) -> LegReport:
        """Reports the keys that differ from the config although the prompts show no effect."""
        report, file = LegReport(), self.engine.model.header
        for each in differing_settings(stated_keys(self.engine), network.config, file.tensors):
            keys: dict[str, object] = {f"{file.architecture}.{key}": x for key, x in each.keys.items()}
            if each.cause in causes:
                continue
            if each.cause in ("sliding_window", "rope_scaling") and all(keys.values()):
                detail = f"{each.detail} That shows only in longer prompts than these."
                report.faults.append(FileFault(finding("file", each.cause, detail, remedy=key_remedy(keys)), keys=keys))
            else:
                report.inconclusive(f"Whether a difference matters that the prompts do not show: {each.detail}")
        return report
