"""Holds an engine on a GGUF to transformers on its checkpoint, at the output of each block."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from logitproof.engines.engine import AnyFamilyEngine
from logitproof.engines.feeds import PLAIN
from logitproof.engines.transformers_loading import load_checkpoint
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.model.model import ModelFiles
from logitproof.progress import Advance
from logitproof.results.comparison import Comparison
from logitproof.results.findings import Finding, finding
from logitproof.results.logits import logit_distance, logit_metrics
from logitproof.verify.engine.references.base import EngineRun, Outputs, ReferenceModel
from logitproof.verify.engine.references.config_guesses import ConfigGuess, differing_settings, limits_of_llamacpp
from logitproof.verify.engine.summary import hidden_by_noise
from logitproof.verify.file.costs import tokenization_cost
from logitproof.verify.judges.block_judge import BlockJudge
from logitproof.verify.judges.gain import GAIN
from logitproof.verify.legs import LegReport, joined
from logitproof.verify.tolerances import span_profile

_EITHER_SIDE = "With no native reference, a fault of llama.cpp would look the same."


class TransformersReference(ReferenceModel):
    engine: AnyFamilyEngine
    name = "transformers"
    compares = "block outputs and logits"

    def __init__(self, engine: AnyFamilyEngine, source: ModelFiles, stored: LegReport, allow: Collection[str]) -> None:
        """`stored` is the file leg's report. This raises EngineError if transformers cannot load the source."""
        super().__init__(engine)
        self._file, self._source, self._stored, self._allow = engine.model.header, source, stored, allow
        self._types = {tensor.type for tensor in self._file.tensors.values()}
        # A checkpoint that was published as MXFP4 or bfloat16 loses nothing in that type.
        exact = {each.tap for each in stored.comparisons if each.relative_error == 0}
        self._rounded_types = {each.type for name, each in self._file.tensors.items() if name not in exact}
        self._coarse_types = sorted(self._rounded_types - {"F32", "F16"})
        self._allowed = LegReport()
        """The allowed faults that transformers has been given, so that they hide no other."""
        self._begin(config=None)

    def judge(self, runs: Sequence[EngineRun], advance: Advance, known: Outputs) -> list[EngineRun]:
        (run,) = runs
        with self.catching_a_crash(run.prompt):
            shown = self.engine.block_outputs(run.token_ids, run.feed)
            comparisons = self._judge.judge(run.prompt, run.token_ids, shown.taps, shown.rounding, run.feed.outputs)
            faulty = list(filter(self._is_fault, comparisons))
            if run.feed == PLAIN:
                self._take(run, shown.taps, comparisons, faulty)
                for block, (count, chosen) in shown.experts.items():
                    self.experts.add(block, count, chosen)
            elif faulty:
                # The plain runs were right, so this is the engine's fault.
                error = f"{faulty[0].relative_error:.2g}"
                detail = f"llama.cpp is right on the prompt in one call, and off by {error} on {run.prompt!r}."
                tap, position = faulty[0].tap, faulty[0].position
                if tap == "logits" and run.feed.outputs and position is not None:
                    position = run.feed.outputs[position]
                self.seen.fail(finding("engine", "unknown", detail, tap, position))
            advance(len(run.token_ids) * len(self.engine.model.extent.stages))
        return [] if self.crash else [run]

    def causes(self) -> set[str]:
        return {"unknown"} if self._first_fault or self.seen.faults else set()

    def review(self) -> bool:
        kl, extent = logit_metrics("engine", self.seen.distances)["engine.mean_kl"], self._source.extent
        self._stored_faults = [
            fault.costing(kl if fault.weights else tokenization_cost(self._judge.logits, extent, fault))
            for fault in self._stored.faults
        ]
        if self._first_fault and self._is_another_value(*self._first_fault):
            tap = self._first_fault[0].tap
            self.seen.inconclusive(f"The blocks from {tap} on: they differ widely, and yet the logits agree.")
            return False
        config = self._judge.config
        guesses = list(differing_settings(self._file, config))
        if self._first_fault and not any(fault.weights for fault in self._stored.faults):
            # Each guess loads the model again, and only one copy is held at a time.
            del self._judge
            found, changed = self._explain(*self._first_fault, [*guesses, *limits_of_llamacpp(config)])
            if changed and found.cause in self._allow:
                self._allowed.fail(replace(found, kl=kl))
                self._begin(changed)
                return True
            self.seen.fail(replace(found, kl=kl))
        else:
            wrong = next((each for each in self.seen.comparisons if not each.within_limit), None)
            if wrong and not self._first_fault:
                self.seen.inconclusive(f"Whether rounding or a fault makes single tokens differ, first at {wrong.tap}.")
            for guess in guesses:
                self.seen.inconclusive(f"Whether it matters that {guess.finding.detail}")
        if self._first_fault and (self._stored.failed() or self.seen.failed()):
            self.seen.inconclusive("The blocks that differ, for any second fault behind the first.")
        return False

    def findings(self, file: LegReport, kl: float | None) -> LegReport:
        report, comparisons = joined(self._allowed), self.seen.comparisons
        if unseen := self.engine.model.extent.layers + 1 - len({each.tap for each in comparisons}):
            report.skip(f"{unseen} blocks on their own: llama.cpp and transformers show no common output of them.")
        if comparisons:
            report.skip(hidden_by_noise(comparisons, self.engine.rounding)[0])
        return report

    def file_leg(self, file: LegReport, engine_leg: LegReport) -> LegReport:
        return replace(file, faults=self._stored_faults)

    def _begin(self, config: Any) -> None:
        """Starts afresh, with transformers on this config, or on the source's own."""
        self._judge, self._stored_faults, self.seen = self._load(config), self._stored.faults, LegReport()
        self._first_fault: tuple[Comparison, list[int], dict[str, Array]] | None = None
        """The wrong tap that comes first in the model, with its prompt and all that the engine showed of that."""
        if self._coarse_types:
            advice = "Verify an f16 conversion against the checkpoint, and this file against that one."
            self.seen.inconclusive(f"Faults as small as the rounding of {', '.join(self._coarse_types)}. {advice}")

    def _load(self, config: Any) -> BlockJudge:
        network = load_checkpoint(self._source.path, "eager", config)
        importance = self._file.has_importance_matrix
        return BlockJudge(network, self._source.extent.layers, self._types, self._rounded_types, importance)

    def _take(
        self, run: EngineRun, shown: dict[str, Array], comparisons: list[Comparison], faulty: list[Comparison]
    ) -> None:
        """Records the comparisons of a plain run."""
        extent = self.engine.model.extent
        columns = min(self._source.extent.vocab_size, extent.vocab_size)
        distance = logit_distance(self._judge.logits(run.token_ids)[:, :columns], shown["logits"][:, :columns])
        self.seen.add_distance("engine", run.prompt, distance)
        self.seen.comparisons += comparisons
        for each in comparisons:
            self.seen.add_shares_of_limit(each)
        for each in faulty:
            if not self._first_fault or extent.order_of(each.tap) < extent.order_of(self._first_fault[0].tap):
                self._first_fault = each, run.token_ids, shown

    def _is_fault(self, comparison: Comparison) -> bool:
        """Tells a fault from a few tokens that owe their error to a router's choice, or to magnified rounding."""
        assert comparison.by_position is not None
        if comparison.within_limit:
            return False
        run_length, over = int(threshold("blocks.sustained_tokens")), comparison.by_position > comparison.limit
        is_typical = np.median(comparison.by_position) > span_profile().typical_limit
        if comparison.profile in ("span.typical", GAIN) or (is_typical and len(over) > run_length):
            return True
        is_sustained = bool(np.convolve(over, np.ones(run_length)).max() >= run_length)
        if any("_exps" in name for name in self._file.tensors):
            return is_sustained and self._types <= {"F32"}
        return is_sustained or comparison.share_of_limit > threshold("noise.beyond_chance")

    def _is_another_value(self, wrong: Comparison, token_ids: list[int], shown: dict[str, Array]) -> bool:
        """Says whether llama.cpp seems to give a block's name to another value, because the logits are still right."""
        least = threshold("blocks.other_value_error_if_quantized" if self._coarse_types else "blocks.other_value_error")
        if wrong.relative_error <= least or wrong.tap == "logits":
            return False
        return self._judge.judge("", token_ids, {"logits": shown["logits"]}, self.engine.rounding)[0].within_limit

    def _explain(
        self, wrong: Comparison, token_ids: list[int], shown: dict[str, Array], guesses: list[ConfigGuess]
    ) -> tuple[Finding, Any]:
        """Returns the finding, and the config with which transformers reproduces the tap if there is one."""
        for guess in guesses:
            again = self._load(guess.config).judge("", token_ids, shown, self.engine.rounding)
            if (same := next(each for each in again if each.tap == wrong.tap)).within_limit:
                found = guess.finding
                detail = f"{found.detail} Given that, transformers reproduces the block to {same.relative_error:.1g}."
                return finding(found.blame, found.cause, detail, wrong.tap, wrong.position, found.remedy), guess.config
        if wrong.profile == GAIN:
            factor = f"{1 + (wrong.gain or 0):.3f}"
            cause, detail = (
                "tensor_scaled",
                f"llama.cpp's values are {factor} times those of transformers on the source",
            )
        else:
            size = f"{wrong.relative_error:.2g} of its length, {wrong.error:.2g} times the rounding noise"
            sides = "llama.cpp on the file and transformers on the source"
            cause, detail = "unknown", f"from the same input, {sides} differ by {size}"
        return finding("file", cause, f"On {wrong.prompt!r}, {detail}. {_EITHER_SIDE}", wrong.tap, wrong.position), None
