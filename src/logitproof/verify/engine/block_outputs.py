"""Judges llama.cpp on a GGUF against transformers on its checkpoint, at the output of each block."""

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from logitproof.engines.feeds import PLAIN, Feed
from logitproof.engines.llamacpp.node import Key
from logitproof.engines.llamacpp.runner import Runner, Take, usual_feeds
from logitproof.engines.probes import Probes
from logitproof.errors import EngineError
from logitproof.formats.gguf_reader import ARCHITECTURE
from logitproof.formats.stored import Array
from logitproof.graph.taps import tap_name
from logitproof.model.model import ModelFiles
from logitproof.progress import progress_bar
from logitproof.results.causes import key_remedy
from logitproof.results.comparison import Comparison
from logitproof.results.findings import Finding, finding
from logitproof.results.logits import logit_distance
from logitproof.verify.engine.coverage import ONE_TOKEN, how_to_reach, thresholds, unreached
from logitproof.verify.engine.experts import ExpertCoverage
from logitproof.verify.engine.gain import GAIN
from logitproof.verify.engine.summary import hidden_by_noise, summarized
from logitproof.verify.file.costs import tokenization_cost
from logitproof.verify.file.weights.pairing import has_importance_matrix
from logitproof.verify.legs import LegReport, joined
from logitproof.verify.tolerances import span_profile

# The settings that most families name alike: the cause, GGUF's key, and the key of transformers' config.
_SETTINGS = (
    ("norm_epsilon", "attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("norm_epsilon", "attention.layer_norm_epsilon", "layer_norm_eps"),
    ("norm_epsilon", "attention.layer_norm_epsilon", "layer_norm_epsilon"),
    ("rope_base", "rope.freq_base", "rope_theta"),
    ("attention_scale", "attention.scale", "attention_multiplier"),
    ("tensor_scaled", "embedding_scale", "embedding_multiplier"),
    ("tensor_scaled", "residual_scale", "residual_multiplier"),
    ("softcap", "final_logit_softcapping", "final_logit_softcapping"),
    ("sliding_window", "attention.sliding_window", "sliding_window"),
)
_ORIGINAL = "original_max_position_embeddings"
_SUSTAINED = 6
"""So many wrong tokens in a row are no router's rounding."""


@dataclass(frozen=True)
class _Guess:
    """A difference that may explain a wrong block."""

    finding: Finding
    config: Any
    """The source's, changed to have that difference."""


class BlockOutputs:
    def __init__(
        self, file: ModelFiles, source: ModelFiles, probes: Probes, stored: LegReport, allow: Collection[str] = ()
    ) -> None:
        assert file.gguf
        self._allow, self._experts = allow, ExpertCoverage()
        self._file, self._gguf, self._source, self._probes = file, file.gguf, source, probes
        self._stored, self._types = stored, {tensor.type for tensor in file.gguf.tensors.values()}
        # A checkpoint that was published as MXFP4 or bfloat16 loses nothing in that type.
        exact = {each.tap for each in stored.comparisons if each.relative_error == 0}
        self._rounded_types = {each.type for name, each in file.gguf.tensors.items() if name not in exact}

    def judge(self, runner: Runner, config: Any = None) -> LegReport:
        """Returns the file leg's report with the cost of each fault, and with what the blocks show.

        `config` stands in for the source's, to give transformers the differences that are allowed.
        """
        report = joined(self._stored)
        if coarse := sorted(self._rounded_types - {"F32", "F16"}):
            advice = "Verify an f16 conversion against the checkpoint, and this file against that one."
            report.skip(f"Faults as small as the rounding of {', '.join(coarse)}. {advice}", needed=True)
        try:
            judge = self._judge(runner, config)
        except EngineError as error:
            report.skip(f"The blocks: {str(error).replace(str(self._source.path), 'the source')}", needed=True)
            return report
        report = joined(report, blocks := self._compare(judge, runner))
        wrong = [each for each in blocks.comparisons if not each.within_limit]
        cost, config = blocks.metrics["engine.mean_kl"], judge.config
        report.faults = [
            fault.costing(cost if fault.weights else tokenization_cost(judge.logits, self._source.extent, fault))
            for fault in report.faults
        ]
        shown = min(filter(self._is_fault, wrong), key=lambda each: self._file.extent.order_of(each.tap), default=None)
        # llama.cpp may give a block's name to another value. After coarse rounding, the logits hide much more.
        if shown and shown.relative_error > (1 / 2 if coarse else 1 / 20) and shown.tap != "logits":
            token_ids = self._probes.token_ids[shown.prompt or ""]
            if judge.judge("", token_ids, {"logits": runner.logits(token_ids)})[0].within_limit:
                report.skip(f"The blocks from {shown.tap} on: they differ widely, and yet the logits agree.", True)
                return report
        if not shown:
            report = joined(report, self._other_ways(judge, runner))
        del judge
        guesses = [*self._differing_settings(config), *self._other_scaling(config)]
        if shown and not any(fault.weights for fault in report.faults):
            found, changed = self._explain(runner, shown, [*guesses, *_limits_of_llamacpp(config)])
            if found.cause in self._allow and changed:
                report, shown = self.judge(runner, changed), None
            report.fail(replace(found, kl=cost))
        else:
            if wrong and not shown:
                report.skip(f"Whether rounding or a fault makes single tokens differ, first at {wrong[0].tap}.", True)
            for guess in guesses:
                report.skip(f"Whether it matters that {guess.finding.detail}", needed=True)
        if shown and report.failed():
            report.skip("The blocks that differ, for any second fault behind the first.", needed=True)
        return report

    def _shown(self, runner: Runner, token_ids: Sequence[int], feed: Feed = PLAIN) -> dict[str, Array]:
        taps = {(f"l_out-{layer}", None): tap_name(layer, "resid_post") for layer in range(self._file.extent.layers)}
        feed = feed if feed.chunks else replace(feed, chunks=(len(token_ids),))
        calls: list[dict[str, Array]] = []
        used = self._gguf.metadata.get(f"{self._gguf.metadata[ARCHITECTURE]}.expert_used_count")
        routed_layers = range(self._file.extent.layers if isinstance(used, int) and not feed.beside else 0)
        rankings = {(f"ffn_moe_argsort-{layer}", None): layer for layer in routed_layers}

        def watch(count: int) -> tuple[Collection[Key], Take]:
            def take(key: Key, values: Array, _: object) -> None:
                rows = values.reshape(-1, values.shape[-1])
                if (layer := rankings.get((key[0], None))) is not None:
                    self._experts.add(layer, rows.shape[1], rows[:, :used].ravel().tolist())
                elif len(rows) == count:
                    calls[-1][taps[key[0], None]] = rows[count // 2 :] if feed.beside else rows

            calls.append({})
            return [*taps, *rankings], take

        logits = runner.feed(token_ids, feed, watch)
        assert logits is not None
        whole = [tap for tap in calls[0] if all(tap in each for each in calls)]
        return {tap: np.concatenate([each[tap] for each in calls]) for tap in whole} | {"logits": logits}

    def _judge(self, runner: Runner, config: Any = None) -> Any:
        from logitproof.engines.transformers_loading import load_checkpoint
        from logitproof.verify.engine.block_judge import BlockJudge

        network, importance = load_checkpoint(self._source.path, "eager", config), has_importance_matrix(self._file)
        return BlockJudge(
            network, self._source.extent.layers, self._types, self._rounded_types, importance, runner.rounding()
        )

    def _other_ways(self, judge: Any, runner: Runner) -> LegReport:
        """The plain run was right, so what differs now is the engine's fault."""
        report, (prompt, token_ids) = LegReport(), max(self._probes.token_ids.items(), key=lambda item: len(item[1]))
        for feed in usual_feeds(len(token_ids), has_cache=True, with_shift=False):
            judge.rounding, opening = runner.rounding(feed), feed.opening(token_ids)
            judged = judge.judge(f"{prompt}, {feed.label}", opening, self._shown(runner, opening, feed))
            if wrong := next((each for each in judged if not each.within_limit and self._is_fault(each)), None):
                detail = (
                    f"llama.cpp is right on {prompt!r} in one call, and off by {wrong.relative_error:.2g} {feed.label}."
                )
                report.fail(finding("engine", "unknown", detail, wrong.tap, wrong.position))
                break
            report.summary.append(f"The engine was also judged on the opening of {prompt!r}, {feed.label}.")
        return report

    def _compare(self, judge: Any, runner: Runner) -> LegReport:
        report = LegReport()
        columns = min(self._source.extent.vocab_size, self._file.extent.vocab_size)
        with progress_bar("Running prompts", self._probes.tokens) as advance:
            for prompt, token_ids in self._probes.token_ids.items():
                shown = self._shown(runner, token_ids)
                report.comparisons += (judged := judge.judge(prompt, token_ids, shown))
                distance = logit_distance(judge.logits(token_ids)[:, :columns], shown["logits"][:, :columns])
                report.add_distance("engine", prompt, distance)
                for each in judged:
                    report.add_curve("engine.share_of_limit", prompt, each.by_position / each.limit)
                advance(len(token_ids))
        report = summarized(report, "block outputs and logits", "llama.cpp", "transformers")
        if unseen := self._file.extent.layers + 1 - len({each.tap for each in report.comparisons}):
            report.skip(f"{unseen} blocks on their own: llama.cpp and transformers show no common output of them.")
        report.skip(hidden_by_noise(report.comparisons, runner.rounding())[0])
        report.skip(f"The engine's other kernels, and positions from {self._probes.longest} on.")
        for missed in unreached(thresholds(self._file), self._probes.longest, self._probes.longest - 1):
            report.miss(missed.name, how_to_reach(missed, self._probes))
        if all(len(set(each)) == 1 for each in self._probes.token_ids.values()):
            report.skip(ONE_TOKEN, needed=True)
        return joined(report, self._experts.report())

    def _is_fault(self, comparison: Comparison) -> bool:
        """A few tokens alone may owe their error to a router's choice, or to a step that magnifies rounding."""
        assert comparison.by_position is not None
        routed = any("_exps" in name for name in self._gguf.tensors)
        typical = np.median(comparison.by_position) > span_profile().typical_limit
        over = comparison.by_position > comparison.limit
        sustained = np.convolve(over, np.ones(_SUSTAINED)).max() >= _SUSTAINED
        if comparison.profile in ("span.typical", GAIN) or (typical and len(over) > _SUSTAINED):
            return True
        exact = self._types <= {"F32"}
        return bool((sustained and (exact or not routed)) or (comparison.share_of_limit > 100 and not routed))

    def _differing_settings(self, config: Any) -> Iterator[_Guess]:
        metadata = self._gguf.metadata
        for cause, key, name in _SETTINGS:
            changed, whole_key = copy.deepcopy(config), f"{metadata[ARCHITECTURE]}.{key}"
            text = changed.get_text_config()
            values = getattr(text, "rope_parameters", None) or {} if name == "rope_theta" else vars(text)
            found, wanted = metadata.get(whole_key, 10000.0 if name == "rope_theta" else None), values.get(name)
            if type(found) in (int, float) and type(wanted) in (int, float) and np.float32(found) != np.float32(wanted):
                values[name] = found
                detail = f"{key} is {found:.7g} in the file and {wanted:.7g} in the source."
                remedy = key_remedy({whole_key: float(wanted or 0) if isinstance(found, float) else wanted})
                yield _Guess(finding("file", cause, detail, remedy=remedy), changed)

    def _other_scaling(self, config: Any) -> Iterator[_Guess]:
        """It may slow only the frequencies that take thousands of tokens to show."""
        changed, prefix = copy.deepcopy(config), f"{self._gguf.metadata[ARCHITECTURE]}.rope.scaling."
        settings = getattr(changed.get_text_config(), "rope_parameters", None) or {}
        for rope in [each for each in settings.values() if isinstance(each, dict)] or [settings]:
            if (kind := rope.get("rope_type")) not in ("linear", "yarn", "llama3", "longrope") or rope.get(
                "factor"
            ) == 1:
                continue
            factor = self._gguf.metadata.get(f"{prefix}factor")
            original = self._gguf.metadata.get(f"{prefix}original_context_length")
            if kind in ("llama3", "longrope"):
                is_lost = not any(name.startswith("rope_f") for name in self._gguf.tensors)
            else:
                is_lost = not factor or self._gguf.metadata.get(f"{prefix}type", "linear") != kind
            found = {} if is_lost or kind not in ("linear", "yarn") else {"factor": factor, _ORIGINAL: original}
            differing = {
                key: x for key, x in found.items() if x and rope.get(key) and np.float32(x) != np.float32(rope[key])
            }
            if is_lost or differing:
                how = "the file does not" if is_lost else f"the file has another {' and '.join(differing)}"
                rope |= {"rope_type": "default"} if is_lost else differing
                yield _Guess(finding("file", "rope_scaling", f"the source scales RoPE by {kind}, and {how}."), changed)

    def _explain(self, runner: Runner, wrong: Comparison, guesses: list[_Guess]) -> tuple[Finding, Any]:
        """Returns the finding, and the config with which transformers reproduces the tap if there is one."""
        token_ids = self._probes.token_ids[wrong.prompt or ""]
        for guess in guesses:
            again = self._judge(runner, guess.config).judge("", token_ids, self._shown(runner, token_ids))
            if (same := next(each for each in again if each.tap == wrong.tap)).within_limit:
                found = guess.finding
                evidence = f"{found.detail} Given that, transformers reproduces the block to {same.relative_error:.1g}."
                return finding(
                    found.blame, found.cause, evidence, wrong.tap, wrong.position, found.remedy
                ), guess.config
        if wrong.profile == GAIN:
            detail = (
                f"On {wrong.prompt!r}, llama.cpp's values are {1 + (wrong.gain or 0):.3f} times those of transformers "
                "on the source. With no native reference, a fault of llama.cpp would look the same."
            )
            return finding("file", "tensor_scaled", detail, wrong.tap, wrong.position), None
        detail = (
            f"On {wrong.prompt!r}, from the same input, llama.cpp on the file and transformers on the source differ by "
            f"{wrong.relative_error:.2g} of its length, {wrong.error:.2g} times the rounding noise. "
            "With no native reference, a fault of llama.cpp would look the same."
        )
        return finding("file", "unknown", detail, wrong.tap, wrong.position), None


def _limits_of_llamacpp(config: Any) -> Iterator[_Guess]:
    """Settings of transformers that no GGUF can record."""
    changed = copy.deepcopy(config)
    rope = getattr(changed.get_text_config(), "rope_parameters", None) or {}
    if rope.get("truncate") is False:
        rope["truncate"] = True
        detail = "llama.cpp rounds YaRN's bounds to whole dimensions, and the source does not."
        remedy = "No GGUF can change this. The engine must leave the bounds unrounded for this model."
        yield _Guess(finding("engine", "rope_scaling", detail, remedy=remedy), changed)
