"""`verify` for a model with no native reference."""

from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import replace

import numpy as np

from logitproof.engines.llamacpp.runner import Runner
from logitproof.engines.probes import Probes, load_probes, plain_id_probes
from logitproof.engines.registry import BackendSettings
from logitproof.errors import EngineError, InputError, LoadError, UnsupportedError
from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.formats.gguf_reader import ARCHITECTURE
from logitproof.formats.stored import is_decodable
from logitproof.graph.weights import Weight
from logitproof.model.generic_family import NO_EXTENT
from logitproof.model.model import MissingWeight, ModelFiles
from logitproof.model.subject import GenericSubject
from logitproof.progress import progress_bar
from logitproof.results.findings import Differences, finding
from logitproof.results.logits import logit_distance, logit_metrics
from logitproof.results.result import Coverage, Result, conclude
from logitproof.verify.checks import VerifySettings
from logitproof.verify.engine.block_outputs import BlockOutputs
from logitproof.verify.file.alone import NO_SOURCE, chat_faults, header_faults, refusal
from logitproof.verify.file.declared import compare_declared
from logitproof.verify.file.parent_keys import compare_keys
from logitproof.verify.file.perplexity import judge_perplexity, prose_ids
from logitproof.verify.file.tokenizer.comparison import compare_tokenizers
from logitproof.verify.file.weights.generic_family import compare_generic_weights
from logitproof.verify.file.weights.pairing import WeightsReport
from logitproof.verify.file.weights.parent import compare_media_tensors, compare_tensors
from logitproof.verify.file.weights.scan import scan_weights
from logitproof.verify.file.weights.suspects import boundary_after
from logitproof.verify.tolerances import forward_profile


def verify_generic(subject: GenericSubject, backend: BackendSettings, settings: VerifySettings) -> Result:
    file, source, result = subject.model, subject.source, Result()
    unjudged: dict[str, Coverage] = {"engine": "not checked" if backend.name == "none" else "inconclusive"}
    if isinstance(subject.obstacle, MalformedGGUF):
        result.take(_contradiction(subject, subject.obstacle))
        result.not_checked.append("All else, because the file cannot be run.")
        return conclude(result, {"engine": "not checked", "file": "inconclusive"})
    has_parent = bool(source and source.gguf)
    can_judge = file.gguf is not None and backend.name in ("llamacpp", "none")
    if not (can_judge or subject.is_variant or has_parent):
        raise UnsupportedError(
            f"{subject.obstacle}. Only llama.cpp, running it as a GGUF, can be verified without a built-in reference"
        )
    if file.spec == NO_EXTENT and not has_parent:
        raise UnsupportedError(
            f"{subject.obstacle}. It lacks a language model's sizes, so it needs a GGUF as its source"
        )
    if subject.is_variant:
        remedy = "Nothing. The model was checked as one of an unknown family is, which shows less."
        result.warnings.append(finding("file", "metadata", f"{subject.reason}.", remedy=remedy))
    result.not_checked.append(f"The steps inside a block, and most causes: {subject.reason.split(': ', 1)[-1]}.")
    if not can_judge:
        result.not_checked.append("The engine: without a built-in reference, only llama.cpp can be judged.")
    if file.gguf is None:
        return conclude(result, unjudged | {"file": "not checked"})

    legs = _GenericLegs(file, source, _probes(file, source, settings), result)
    legs.compare_stored()
    if backend.name == "llamacpp":
        unjudged["engine"] = legs.run(backend.cache_type)
    elif source and not has_parent:
        legs.differences.skip("The tensors and settings that a converter changes: that takes llama.cpp.", needed=True)
    return conclude(result, unjudged | {"file": legs.finish()})


def _contradiction(subject: GenericSubject, error: MalformedGGUF) -> Differences:
    """Only a source can tell a tensor that was lost from a file that miscounts its blocks."""
    file, source = subject.model.gguf, subject.source
    assert file
    blocks = file.metadata.get(f"{file.metadata[ARCHITECTURE]}.block_count")
    if not (isinstance(error, MissingWeight) and source and source.spec.layers == blocks):
        return header_faults(subject.model, error)
    differences = Differences()
    differences.fail(finding("file", "tensor_missing", f"The file lacks a tensor: {subject.reason}.", error.weight))
    return differences


def _probes(file: ModelFiles, source: ModelFiles | None, settings: VerifySettings) -> Probes:
    if NO_EXTENT in (file.spec, source and source.spec):
        return Probes([])
    if source and (source.spec.layers, source.spec.width) != (file.spec.layers, file.spec.width):
        sizes = " against ".join(f"{each.spec.layers} blocks of width {each.spec.width}" for each in (source, file))
        raise InputError(f"{source.path} is another model than {file.path}: {sizes}")
    try:
        return load_probes(settings.prompts, file, source, settings.max_tokens)
    except LoadError as error:
        return plain_id_probes(file, settings.max_tokens, error)


class _GenericLegs:
    def __init__(self, file: ModelFiles, source: ModelFiles | None, probes: Probes, result: Result) -> None:
        assert file.gguf
        self._file, self._gguf, self._source, self._probes, self._result = file, file.gguf, source, probes, result
        self.differences = header_faults(file)
        self._weights = WeightsReport()

    def compare_stored(self) -> None:
        file, source, differences = self._file, self._source, self.differences
        if source and source.gguf:
            if (theirs := source.gguf.metadata[ARCHITECTURE]) != (ours := self._gguf.metadata[ARCHITECTURE]):
                raise InputError(f"{source.path} is another model than {file.path}: {theirs!r} against {ours!r}")
            self._weights = compare_tensors(source, file)
            differences.add(compare_media_tensors(source, file))
            differences.add(compare_keys(source.gguf, self._gguf))
            differences.skip("The source itself: whatever is wrong in it is wrong in the file too.")
        else:
            decodable = {name: Weight(each) for name, each in self._gguf.tensors.items() if is_decodable(each.type)}
            scanned = scan_weights(decodable, boundary_after)
            # A source says whether zeros are right.
            differences.faults += [each for each in scanned.faults if not (source and each.warning)]
            if source is None:
                differences.skip(NO_SOURCE)
                differences.add(chat_faults(file))
                return
            self._weights = compare_generic_weights(source, file)
        differences.add(self._weights)
        self._result.take_weights(self._weights.comparisons)
        differences.add(compare_declared(source, file))
        differences.add(compare_tokenizers(source, file, self._probes))
        differences.add(chat_faults(file, source, differences))

    def run(self, cache_type: str) -> Coverage:
        """Returns how far the engine was judged."""
        source, has_parent = self._source, bool(self._source and self._source.gguf)
        if not source or has_parent:
            self.differences.skip("The engine's results: only a checkpoint gives this family a second opinion.")
        try:
            with closing(Runner(self._file, cache_type)) if self._probes.token_ids else nullcontext() as runner:
                if runner and self._starts_decoding(runner, needed=not has_parent):
                    if source and not has_parent:
                        blocks = BlockOutputs(self._file, source, self._probes, self._result, self.differences)
                        return blocks.judge(runner, self._weights)
                    self._run_without_a_second_opinion(runner, cache_type)
        except EngineError as error:
            self._blame(error, cache_type, has_parent)
        return "not checked" if has_parent else "inconclusive"

    def _starts_decoding(self, runner: Runner, needed: bool) -> bool:
        runner.start()
        metadata = self._gguf.metadata
        has_encoder = any(name.startswith("enc.") for name in self._gguf.tensors)
        # A checkpoint can show that the mask was lost. Without one, such a file is taken for an encoder like BERT.
        is_unmasked = metadata.get(f"{metadata[ARCHITECTURE]}.attention.causal") is False
        if self._file.pooling or has_encoder or (is_unmasked and not (self._source and self._source.gguf is None)):
            self.differences.skip("What llama.cpp computes: a model with an encoder or pooling is only loaded.", needed)
            return False
        self._result.summary.insert(0, f"Ran {self._probes.described}.")
        self._result.attachments["prompts"] = self._probes.identities
        self._result.metrics |= {"prompts": len(self._probes.token_ids), "tokens": self._probes.tokens}
        return True

    def _blame(self, error: EngineError, cache_type: str, has_parent: bool) -> None:
        is_unknown = "unknown model architecture" in str(error)
        if is_unknown and not has_parent:
            raise self._gguf.unsupported(f"unsupported architecture: {error}") from error
        self.differences.skip(f"What llama.cpp computes: {error}", needed=not has_parent)
        if is_unknown or self.differences.failed():
            return
        found = refusal(error, self._file) if isinstance(error, LoadError) else finding("engine", "unknown", str(error))
        if self._source and has_parent:
            try:
                with closing(Runner(self._source, cache_type)) as parent:
                    parent.logits(next(iter(self._probes.token_ids.values())))
            except EngineError:
                remedy = "Verify the source. It may also need a newer llama.cpp than the one installed here."
                self.differences.warn(
                    replace(found, detail=f"{found.detail} It fails on the source too.", remedy=remedy)
                )
                return
        self.differences.fail(found)

    def finish(self) -> Coverage:
        self._result.take(self.differences)
        self._result.not_checked += self._probes.left_out
        return "not checked" if self._source is None else "pass" if self.differences.complete else "inconclusive"

    def _run_without_a_second_opinion(self, runner: Runner, cache_type: str) -> None:
        """With a parent, the same engine runs both files, which measures what the quantization lost."""
        result, differences, distances = self._result, self.differences, []
        with ExitStack() as stack, progress_bar("Running prompts", self._probes.tokens) as advance:
            parent = stack.enter_context(closing(Runner(self._source, cache_type))) if self._source else None
            for prompt, token_ids in self._probes.token_ids.items():
                if not np.isfinite(logits := runner.logits(token_ids)).all():
                    if not differences.failed():
                        detail = f"On {prompt!r}, llama.cpp's logits are not finite, though the weights are."
                        differences.fail(finding("engine", "nonfinite", detail, "logits"))
                    return
                # A parent that llama.cpp refuses is no fault of the file.
                with suppress(EngineError):
                    if parent and (expected := parent.logits(token_ids)).shape == logits.shape:
                        distances.append(distance := logit_distance(expected, logits))
                        result.add_curve("file.kl", prompt, np.arange(len(token_ids)), distance.kl)
                advance(len(token_ids))
        if distances:
            result.metrics |= logit_metrics("file", distances)
            is_exact = not any(each.relative_error for each in self._weights.comparisons)
            same_types = all(
                each.difference.expected.type == each.difference.actual.type for each in self._weights.comparisons
            )
            if (
                is_exact
                and same_types
                and result.metrics["file.max_logprob_error"] > forward_profile().logprob_limit
                and not differences.failed()
            ):
                differences.skip(
                    "Why the file computes other logits than its source, though every tensor is the same.", True
                )
            differences.summary.append(f"Against the source, both in llama.cpp: {result.describe_logits('file')}.")
        elif self._source is None and (prose := prose_ids(self._file, self._probes.room)):
            judge_perplexity(prose, runner.logits(prose), result)
