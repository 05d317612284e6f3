"""Holds an engine to transformers on the file's own weights, at every value that both of them compute."""

import re
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from logitproof.engines.any_family.pairing import Pair, PairSearch
from logitproof.engines.any_family.watched import WatchedNetwork
from logitproof.engines.engine import ValueEngine
from logitproof.engines.executor import run_to_end
from logitproof.engines.feeds import PLAIN
from logitproof.errors import NetworkError
from logitproof.formats.thresholds import threshold
from logitproof.model.checkpoint import read_checkpoint_config
from logitproof.model.tokenizer import text_config
from logitproof.progress import Advance
from logitproof.results.causes import key_remedy
from logitproof.results.findings import FileFault, finding, merged_by_cause
from logitproof.results.logits import top_distance
from logitproof.verify.by_value.blame import faults_of, stated_keys, where
from logitproof.verify.by_value.declared import Keys, differing_settings
from logitproof.verify.by_value.failure import Failure, judged_stages
from logitproof.verify.by_value.guess import with_guesses
from logitproof.verify.by_value.judge import JudgedStage, ValueJudge
from logitproof.verify.by_value.search import Guesses, reproduce
from logitproof.verify.by_value.setting_guesses import has_other_gelu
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
        self._broken = ""
        """Why transformers could not go on."""
        self._begin()

    def judge(self, runs: Sequence[EngineRun], advance: Advance, known: Outputs) -> list[EngineRun]:
        try:
            return [] if self._broken else self._judge(runs, advance)
        except NetworkError as error:
            self._broken = str(error)
            return []

    def _judge(self, runs: Sequence[EngineRun], advance: Advance) -> list[EngineRun]:
        while not (self._has_paired or self.crash):
            with self.catching_a_crash((first := self._pairing_run()).prompt):
                self._find_pairs(first, advance if self.engine.own_prompts else lambda _: None)
                if not (self.review() or self._failures or self.engine.own_prompts):
                    self._judge_untapped(first)
        if self.engine.own_prompts:
            return list(runs)
        # Only short runs wait on disk to share each block's weights. A plain one is judged while the engine computes.
        groups = [[each] for each in runs if each.feed == PLAIN] + [[each for each in runs if each.feed != PLAIN]]
        for group in filter(None, groups):
            with self.catching_a_crash(group[0].prompt), ExitStack() as stack:
                names, passes = {each.name for each in self._pairs.values()}, {}
                for run in group if not self.crash else ():
                    judge = stack.enter_context(self._judging(run, names, once=run.feed == PLAIN))
                    passes[run] = self._judged(judge, None, advance, is_measured=run.feed == PLAIN)
                run_to_end(passes, [self._network.network.cache])
        return [] if self.crash else list(runs)

    def causes(self) -> set[str]:
        return {"unknown"} if self._failures else set()

    def review(self) -> bool:
        """Explains the first failure of each kind of site."""
        failures = {kind: each for kind, each in self._failures.items() if kind not in self._reviewed}
        for kind in sorted(failures, key=lambda kind: (failures[kind].stages[-1].stage, len(failures[kind].sites))):
            self._reviewed.add(kind)
            if self._searches < threshold("diagnosis.most_faults") and self._explain(failures[kind]):
                return True
        return False

    def review_feeds(self) -> bool:
        failure = None if self._reviewed else next(iter(self._failures.values()), None)
        return failure is not None and self._explain(failure, only_if_tolerated=True)

    def findings(self, file: LegReport, kl: float | None) -> LegReport:
        report = joined(self._adopted)
        report.faults += [each.costing(kl) for each in self._faults]
        report.add(doubts(self.seen.comparisons, self.engine.rounding))
        report.add(self._described)
        if self._is_spoiled:
            report.inconclusive("The values from the first that is not finite in transformers too.")
        if self._broken:
            report.inconclusive(f"The values from some point on: {self._broken}")
        if self._failures:
            report.inconclusive("The values that differ, for any second fault behind the first.")
        if not self._reviewed and (failure := next(iter(self._failures.values()), None)):
            detail = f"The engine is right on a prompt in one call. {where(self.engine, failure)}"
            report.fail(finding("engine", "unknown", detail, failure.place, failure.comparison.position))
        if self.engine.is_llamacpp and self._has_paired and not self._faults:
            report.add(self._unseen_settings({each.finding.cause for each in report.faults}))
        return report

    def file_leg(self, file: LegReport, engine_leg: LegReport) -> LegReport:
        """An engine's fault that has no name may yet be the file's."""
        if any(each.finding.cause == "unknown" for each in self._faults):
            file = joined(file)
            file.inconclusive("Whether the file has a share in the difference, because its cause was not found.")
        return file

    def _begin(self) -> None:
        self.seen, self._described, self._has_paired = LegReport(), LegReport(), False
        self._is_spoiled = False
        """Some value of transformers itself is not finite, for which the engine cannot be blamed."""
        self._pairs: dict[str, Pair] = {}
        self._failures: dict[str, Failure] = {}
        """The first failure of each kind of site, whatever its block."""
        self._measured = self._searches = 0
        self._faults: list[FileFault] = []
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
        if self.engine.is_llamacpp and has_other_gelu(network.network.config, shown.values):
            detail = "llama.cpp takes the tanh form of GELU for the source's erf form. They differ by at most 5e-4."
            self._described.warn(finding("engine", "activation", detail))
        if unseen := set(network.stages[:-1]) - {each.stage for each in self._pairs.values()}:
            self._described.skip(f"{len(unseen)} blocks on their own: the engine shows none of their values.")

    def _judge_untapped(self, run: EngineRun) -> None:
        """An engine may fuse steps if no value is read between them. A result that this changes is judged alone."""
        tap, names = self._network.readout.tap, {each.name for each in self._pairs.values()}
        with (
            self._judging(run, names) as tapped,
            self._judging(replace(run, prompt=f"{run.prompt}, without taps"), ()) as judge,
        ):
            # A server shows no result if none of its answers could be used.
            results = [each.shown.values.get(tap, ()) for each in (tapped, judge)]
            if not np.array_equal(results[0], results[1], equal_nan=True):
                passes = {run: self._judged(judge, None, lambda _: None, is_measured=False)}
                run_to_end(passes, [self._network.network.cache])

    @contextmanager
    def _judging(self, run: EngineRun, names: Collection[str] | None, *, once: bool = False) -> Iterator[ValueJudge]:
        with closing(self.engine.show_values(run.token_ids, run.feed, names, once=once)) as shown:
            network = replace(self._network, token_ids=run.token_ids, output_rows=shown.output_rows)
            yield ValueJudge(network, shown, run.prompt)
            for block, (count, chosen) in shown.experts.items():
                self.experts.add(block, count, chosen)

    def _judged(
        self, judge: ValueJudge, search: PairSearch | None, advance: Advance, *, is_measured: bool
    ) -> Generator[None]:
        """If it `is_measured`, a pass that takes nothing from the engine runs too, and their results are compared."""
        network, tap, tokens, free = judge.reference, judge.reference.readout.tap, len(judge.reference.token_ids), None
        if is_measured and network.network.is_large:
            # No verdict depends on that distance, so a few hundred tokens do for a large model.
            is_measured = not self._measured or self._measured + tokens <= threshold("file.least_kl_tokens")
            self._measured += tokens if is_measured else 0
        for stage, failures in judged_stages(judge, self._pairs, search):
            self._take(stage, failures)
            if stage.stage < network.stages[-1]:
                free = network.run(stage.stage, free, lambda *_: None) if is_measured else None
                advance(tokens)
                yield
            elif tap not in stage.comparisons:
                self.seen.inconclusive(f"The result on {judge.prompt!r}: the engine shows no {tap} of its size.")
            elif free:
                head = stage.judge.reference
                sides = head.result(head.run(stage.stage, free, lambda *_: None)), stage.values[self._pairs[tap].name]
                if (top_ids := judge.shown.top_ids) is not None:
                    top_ids = top_ids if len(top_ids) == len(sides[1]) else top_ids[head.output_rows]
                    distance = top_distance(sides[0], top_ids, sides[1], may_be_shifted=True)
                    self.seen.add_distance("engine", judge.prompt, distance, head.output_rows)
                else:
                    ours, theirs = ({tap: each[:, : min(x.shape[1] for x in sides)]} for each in sides)
                    self.seen.add_outputs("engine", judge.prompt, ours, theirs, head.output_rows)
        advance(2 * tokens)

    def _explain(self, failure: Failure, *, only_if_tolerated: bool = False) -> bool:
        """Adds the failure's findings. Returns True if transformers has adopted its cause, and all starts anew."""
        with self._network.network.cache.for_one_block():
            tensors = replace(self._tensors, network=self._network.network)
            found = reproduce(failure, tensors, stated_keys(self.engine), self._reproductions)
            if found and found.is_repeated:
                return False
            if found:
                failure = replace(failure, explained_by=with_guesses(failure.judge.reference, found.guesses))
            faults = list(faults_of(self.engine, failure, found, tensors.learned))
        is_tolerated = all(each.warning or each.finding.cause in self._allow for each in faults)
        if found and is_tolerated and len(self._adopted.faults) < threshold("diagnosis.most_faults"):
            self._adopted.faults += faults
            self._network = with_guesses(self._network, found.guesses)
            self._begin()
            return True
        if only_if_tolerated:
            return False
        self._reproductions += [found.guesses] if found else []
        # Each kind of tensor with the same mistake must be found, so that `repair` mends them all.
        self._searches += not any(each.mended for each in faults)
        self._faults = merged_by_cause([*self._faults, *faults])
        return False

    def _take(self, stage: JudgedStage, failures: Sequence[Failure]) -> None:
        for site, each in stage.comparisons.items():
            assert each.by_position is not None
            self.seen.comparisons.append(each)
            self.seen.add_shares_of_limit(each, stage.judge.rows(site, len(each.by_position)))
        for failure in failures:
            if (own := failure.comparison.difference.expected).nan_count or own.inf_count:
                self._is_spoiled = True
                continue
            kept = self._failures.setdefault(kind := re.sub(r"\d+", "", failure.site), failure)
            if failure.stages[-1].stage < kept.stages[-1].stage:
                self._failures[kind] = failure

    def _unseen_settings(self, causes: set[str]) -> LegReport:
        """Reports the keys that differ from the config although the prompts show no effect."""
        report, file, stated = LegReport(), self.engine.model.header, stated_keys(self.engine)
        for each in differing_settings(stated, self._network.network.config, file.tensors):
            keys: dict[str, object] = {f"{file.architecture}.{key}": x for key, x in each.keys.items()}
            found = finding("file", each.cause, each.detail, remedy=key_remedy(keys))
            if each.cause in causes or (each.cause == "sliding_window" and self._is_same_window(each.keys)):
                continue
            if each.cause in ("sliding_window", "rope_scaling"):
                detail = f"{each.detail} That shows only in longer prompts than these."
                report.faults.append(FileFault(replace(found, detail=detail), keys=keys))
            elif each.cause == "softcap":
                report.inconclusive(f"Whether a difference matters that the prompts do not show: {each.detail}")
            else:
                report.warn(replace(found, detail=f"{each.detail} The engine computes the source's values even so."))
        return report

    def _is_same_window(self, wanted: Keys) -> bool:
        """transformers halves some windows as it reads a config. One that the prompts have passed is right too."""
        ((key, size),), longest = wanted.items(), max(len(self._network.token_ids), len(self._pairing_run().token_ids))
        as_saved = text_config(read_checkpoint_config(self._network.network.folder)).get("sliding_window")
        stored = stated_keys(self.engine)[key]
        return stored == as_saved or any(each in range(1, longest) for each in (size, stored))
