"""`verify` for a family with no native reference: transformers against llama.cpp, at block boundaries."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from logitproof.backends.llamacpp.runner import Runner
from logitproof.backends.registry import BackendSettings
from logitproof.checks.probes import Probes, load_probes
from logitproof.checks.resolve import ForeignSubject
from logitproof.checks.result import Result, conclude, worst_by_layer
from logitproof.checks.settings import VerifySettings
from logitproof.checks.tokenizer_leg import compare_tokenizers
from logitproof.checks.verify import NO_SOURCE
from logitproof.compare.all_weights import has_importance_matrix, nonfinite_weights
from logitproof.compare.comparison import Comparison
from logitproof.compare.costs import tokenization_cost
from logitproof.compare.findings import FileFault, Finding, finding
from logitproof.compare.foreign_weights import boundary_after, compare_foreign_weights
from logitproof.compare.logits import LogitDistance, logit_distance, logit_metrics
from logitproof.compare.tolerance import span_profile
from logitproof.errors import EngineError, InputError, UnsupportedError
from logitproof.formats.gguf_reader import ARCHITECTURE
from logitproof.formats.stored import Array
from logitproof.model.model import ModelFiles
from logitproof.model.taps import order_of, tap_name
from logitproof.model.weights import Weight
from logitproof.progress import progress_bar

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
_SUSTAINED = 6
"""So many wrong tokens in a row are no router's rounding."""


def verify_foreign(subject: ForeignSubject, backend: BackendSettings, settings: VerifySettings) -> Result:
    file, source = subject.model, subject.source
    if file.gguf is None or backend.name not in ("llamacpp", "none") or (backend.name == "none" and not source):
        raise UnsupportedError(f"{subject.reason}. Only llama.cpp, on a GGUF, can be verified without one")
    if source and (source.spec.layers, source.spec.width) != (file.spec.layers, file.spec.width):
        sizes = " against ".join(f"{each.spec.layers} blocks of width {each.spec.width}" for each in (source, file))
        raise InputError(f"{source.path} is another model than {file.path}: {sizes}")
    if subject.missing_weight:
        lost = finding(
            "file",
            "tensor_missing",
            f"The file lacks a tensor of the source: {subject.reason}.",
            subject.missing_weight,
        )
        result = Result(findings=[lost], not_checked=["All else, because the file cannot be run."])
        return conclude(result, {"engine": "not checked", "file": "fail"})
    probes = load_probes(settings.prompts, file, source, settings.max_tokens)
    leg = _ForeignLegs(file, source, probes)
    leg.result.not_checked.append(f"The steps inside a block, and most causes: {subject.reason.split(': ', 1)[-1]}.")
    leg.compare_stored()
    if backend.name == "llamacpp":
        with closing(Runner(file, backend.cache_type)) as runner:
            leg.run(runner)
    else:
        leg.skip("The tensors and settings that a converter changes: that takes llama.cpp.")
    return leg.finish(engine_given=backend.name == "llamacpp")


class _ForeignLegs:
    def __init__(self, file: ModelFiles, source: ModelFiles | None, probes: Probes) -> None:
        assert file.gguf
        self._file, self._gguf, self._source, self._probes = file, file.gguf, source, probes
        self._types = {tensor.type for tensor in file.gguf.tensors.values()}
        self._faults: list[FileFault] = []
        self._engine_findings: list[Finding] = []
        self._complete = True
        self.result = Result(summary=[f"Ran {probes.described}."], attachments={"prompts": probes.identities})
        self.result.metrics |= {"prompts": len(probes.token_ids), "tokens": probes.tokens}

    def skip(self, what: str, needed: bool = True) -> None:
        self.result.not_checked.append(what)
        self._complete &= not needed

    def compare_stored(self) -> None:
        tensors = self._gguf.tensors
        for tensor in tensors.values():
            tensor.require_decodable()
        self._faults += nonfinite_weights({name: Weight(tensor) for name, tensor in tensors.items()}, boundary_after)
        if self._source is None:
            self.skip(NO_SOURCE)
            self.skip("The engine's results: only a source gives this family a second opinion.")
            return
        weights = compare_foreign_weights(self._source, self._file)
        self._faults += weights.faults
        self._faults += compare_tokenizers(self._source, self._file, self._probes, self.result, self.skip)
        self.result.comparisons += weights.comparisons
        matching = sum(each.within_limit for each in weights.comparisons)
        self.result.summary.append(f"{matching} of {len(tensors)} tensors match the source within rounding.")
        if unpaired := len(tensors) - len(weights.comparisons):
            self.skip(f"{unpaired} tensors that a converter may change, beyond what the prompts reach of them.", False)
        if coarse := sorted(self._types - {"F32", "F16"}):
            self.skip(f"Faults as small as the rounding of {', '.join(coarse)}. Verify an f32 or f16 conversion too.")

    def run(self, runner: Runner) -> None:
        try:
            if self._source is None:
                for prompt, token_ids in self._probes.token_ids.items():
                    if not np.isfinite(self._shown(runner, token_ids)["logits"]).all() and not self._faults:
                        detail = f"On {prompt!r}, llama.cpp's logits are not finite, though the weights are."
                        self._engine_findings = [finding("engine", "nonfinite", detail, "logits")]
            else:
                self._compare_boundaries(self._source, runner)
        except _NotRun as refusal:
            if "unknown model architecture" in str(refusal):
                raise self._gguf.unsupported(f"unsupported architecture: {refusal}") from refusal
            self.skip(f"The blocks: {refusal}")
            if not self._faults:
                self._engine_findings = [finding("engine", "unknown", str(refusal))]

    def finish(self, engine_given: bool) -> Result:
        self.result.findings += [fault.finding for fault in self._faults] + self._engine_findings
        self.result.not_checked += self._probes.left_out
        sound = "pass" if self._complete else "inconclusive"
        # With no reference of our own, a difference that the file explains leaves the engine unjudged.
        engine = "fail" if self._engine_findings else "inconclusive" if self._faults else sound
        file = "fail" if self._faults else sound if self._source else "not checked"
        return conclude(self.result, {"engine": engine if engine_given else "not checked", "file": file})

    def _shown(self, runner: Runner, token_ids: Sequence[int]) -> dict[str, Array]:
        taps = {(f"l_out-{layer}", None): tap_name(layer, "resid_post") for layer in range(self._file.spec.layers)}
        shown: dict[str, Array] = {}
        try:
            runner.empty_context(len(token_ids))
            logits = runner.decode(
                token_ids, 0, taps, lambda key, values, _: shown.update({taps[key[0], None]: values[0]})
            )
        except EngineError as error:
            raise _NotRun(str(error)) from error
        return shown | {"logits": logits}

    def _judge(self, source: ModelFiles, config: Any = None) -> Any:
        from logitproof.backends.transformers_loading import load_checkpoint
        from logitproof.compare.boundaries import BoundaryJudge

        network = load_checkpoint(source.path, "eager", config)
        return BoundaryJudge(network, source.spec.layers, self._types, has_importance_matrix(self._file))

    def _compare_boundaries(self, source: ModelFiles, runner: Runner) -> None:
        judge, result = None, self.result
        comparisons: list[Comparison] = []
        distances: list[LogitDistance] = []
        with progress_bar("Running prompts", self._probes.tokens) as advance:
            for prompt, token_ids in self._probes.token_ids.items():
                shown = self._shown(runner, token_ids)
                judge = judge or self._judge(source)
                comparisons += (judged := judge.judge(prompt, token_ids, shown))
                columns = min(source.spec.vocab_size, self._file.spec.vocab_size)
                distances.append(logit_distance(judge.logits(token_ids)[:, :columns], shown["logits"][:, :columns]))
                positions = np.arange(len(token_ids))
                result.add_curve("engine.kl", prompt, positions, distances[-1].kl)
                for each in judged:
                    result.add_curve("engine.share_of_limit", prompt, positions, each.by_position / each.limit)
                advance(len(token_ids))
        assert judge
        self._summarize(comparisons, distances)
        cost, config = result.metrics["engine.mean_kl"], judge.config
        wrong = [each for each in comparisons if not each.within_limit]
        self._faults = [
            replace(
                fault,
                finding=replace(
                    fault.finding, kl=cost if fault.weights else tokenization_cost(judge.logits, source.spec, fault)
                ),
            )
            for fault in self._faults
        ]
        shown_fault = next(
            (each for each in sorted(wrong, key=lambda each: order_of(each.tap)) if self._is_fault(each)), None
        )
        if shown_fault and shown_fault.relative_error > 1 / 2 and shown_fault.tap != "logits":
            token_ids = self._probes.token_ids[shown_fault.prompt or ""]
            if judge.judge("", token_ids, {"logits": self._shown(runner, token_ids)["logits"]})[0].within_limit:
                self.skip(f"The blocks from {shown_fault.tap} on: they differ widely, and yet the logits agree.")
                return
        del judge
        differing = list(self._differing_settings(config))
        explained = {fault.finding.layer for fault in self._faults if fault.weights}
        if shown_fault and not explained:
            self._faults.append(FileFault(replace(self._explain(source, runner, shown_fault, differing), kl=cost)))
            return
        if wrong and not shown_fault:
            self.skip(
                f"Single tokens that differ, first at {wrong[0].tap}: rounding could do that, and so could a fault."
            )
        for _, detail, _ in differing:
            self.skip(f"Whether it matters that {detail}")

    def _is_fault(self, comparison: Comparison) -> bool:
        """A few tokens alone may owe their error to a router's choice, or to a step that magnifies rounding."""
        assert comparison.by_position is not None
        routed = any("_exps" in name for name in self._gguf.tensors)
        typical = np.median(comparison.by_position) > span_profile().typical_limit
        over = comparison.by_position > comparison.limit
        sustained = np.convolve(over, np.ones(_SUSTAINED)).max() >= _SUSTAINED
        if comparison.profile == "span.typical" or (typical and len(over) > _SUSTAINED):
            return True
        exact = self._types <= {"F32"}
        return bool((sustained and (exact or not routed)) or (comparison.share_of_limit > 100 and not routed))

    def _differing_settings(self, config: Any) -> Iterator[tuple[str, str, Any]]:
        """The cause, the difference in words, and the source's config with the file's value."""
        metadata = self._gguf.metadata
        for cause, key, name in _SETTINGS:
            changed = copy.deepcopy(config)
            text = changed.get_text_config()
            values = getattr(text, "rope_parameters", None) or {} if name == "rope_theta" else vars(text)
            found = metadata.get(f"{metadata[ARCHITECTURE]}.{key}", 10000.0 if name == "rope_theta" else None)
            wanted = values.get(name)
            if type(found) in (int, float) and type(wanted) in (int, float) and np.float32(found) != np.float32(wanted):
                values[name] = found
                yield cause, f"{key} is {found:.7g} in the file and {wanted:.7g} in the source.", changed

    def _explain(
        self, source: ModelFiles, runner: Runner, wrong: Comparison, settings: list[tuple[str, str, Any]]
    ) -> Finding:
        token_ids = self._probes.token_ids[wrong.prompt or ""]
        for cause, detail, config in settings:
            again = self._judge(source, config).judge("", token_ids, self._shown(runner, token_ids))
            if (same := next(each for each in again if each.tap == wrong.tap)).within_limit:
                evidence = f"{detail} Given the file's value, transformers reproduces it to {same.relative_error:.1g}."
                return finding("file", cause, evidence, wrong.tap, wrong.position)
        detail = (
            f"On {wrong.prompt!r}, from the same input, llama.cpp on the file and transformers on the source differ by "
            f"{wrong.relative_error:.2g} of its length, {wrong.error:.2g} times the rounding noise. "
            "With no native reference, a fault of llama.cpp would look the same."
        )
        return finding("file", "unknown", detail, wrong.tap, wrong.position)

    def _summarize(self, comparisons: list[Comparison], distances: list[LogitDistance]) -> None:
        result, worst = self.result, max(comparisons, key=lambda each: each.share_of_limit)
        result.comparisons += comparisons
        result.metrics |= {"engine.steps": len(comparisons), "engine.worst_share_of_limit": worst.share_of_limit}
        result.metrics |= logit_metrics("engine", distances)
        result.layer_metrics["engine.step_error"] = worst_by_layer(
            (each.tap, each.relative_error) for each in comparisons
        )
        result.summary += [
            f"{sum(each.within_limit for each in comparisons):,} of {len(comparisons):,} block outputs and logits are "
            f"within tolerance; the worst, {worst.tap}, is at {worst.share_of_limit:.2g} of its limit.",
            f"llama.cpp against transformers: {result.describe_logits('engine')}.",
        ]
        if unseen := self._file.spec.layers + 1 - len({each.tap for each in comparisons}):
            self.skip(f"{unseen} blocks on their own: llama.cpp and transformers show no common output of them.", False)
        hidden = max(each.noise or 0 for each in comparisons) * span_profile().typical_limit
        self.skip(
            f"Faults within the rounding noise, which could hide a change of {hidden:.1g} of a block's output.", False
        )
        longest = max(map(len, self._probes.token_ids.values()))
        self.skip(f"The engine's cached decoding, its other kernels, and positions from {longest} on.", False)


class _NotRun(Exception):
    """llama.cpp refused the file, or crashed on it."""
