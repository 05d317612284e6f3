"""Runs the prompts for both legs of a native family. The legs share the file's logits, one prompt at a time."""

from contextlib import suppress
from dataclasses import replace

from logitproof.engines.base import Backend
from logitproof.engines.feeds import logit_rows
from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import Probes, identity
from logitproof.engines.recorded import RecordedBackend
from logitproof.engines.server import ServerBackend
from logitproof.errors import EngineError
from logitproof.formats.prompts import Prompt
from logitproof.formats.stored import Array
from logitproof.formats.tensor_types import block_size
from logitproof.graph.taps import role_of
from logitproof.model.model import NativeModel
from logitproof.model.subject import Subject
from logitproof.progress import Advance, progress_bar
from logitproof.results.findings import FileFault
from logitproof.results.result import worst_by_layer
from logitproof.verify.engine.coverage import thresholds
from logitproof.verify.engine.leg import EngineLeg
from logitproof.verify.engine.serving import compare_chats, compare_tokens, other_file
from logitproof.verify.file.costs import file_costs
from logitproof.verify.file.forward import compare_forward
from logitproof.verify.file.perplexity import judge_perplexity, prose_ids
from logitproof.verify.legs import NO_ENGINE, LegReport, Legs, joined


def run_with_reference(subject: Subject, engine: Backend | None, probes: Probes, stored: LegReport) -> Legs:
    """`stored` is the file leg's report so far."""
    model, source = subject.model, subject.source
    before = _before_computing(subject, engine, probes)
    passes = source and _ForwardPasses(source, model)
    engine_leg = EngineLeg(engine, thresholds(model, source)) if engine and not _is_other_model(before) else None
    traced = {engine.path.name: engine.token_ids} if isinstance(engine, RecordedBackend) else {}
    prose, perplexity = (
        prose_ids(model, probes.room) if probes.room and not source and "logits" in model.graph else [],
        None,
    )
    work = probes.tokens * bool(source) + (sum(map(len, traced.values())) or probes.tokens) * bool(engine_leg)
    with progress_bar("Running prompts", work * len(model.extent.stages)) as advance:
        for prompt, token_ids in probes.token_ids.items():
            outputs = passes.run(prompt, token_ids, advance) if passes else None
            if token_ids == prose and not perplexity:
                outputs = NumpyBackend(model).trace(prose, model.graph.outputs)
                perplexity = judge_perplexity(prose, outputs["logits"])
            if engine_leg and not traced:
                engine_leg.run(prompt, token_ids, advance, outputs)
        if engine_leg and traced:
            engine_leg.run(*next(iter(traced.items())), advance)
        if engine_leg:
            engine_leg.run_other_ways()

    file = passes.report(stored, probes) if passes else stored
    if prose:
        file = joined(file, perplexity or judge_perplexity(prose, NumpyBackend(model).logits(prose)))
    if traced:
        # Where the file leg blames an engine it means llama.cpp, and the trace is of another engine.
        faults = [replace(each, warning=each.warning or each.finding.blame == "engine") for each in file.faults]
        file = replace(file, faults=faults)
    every = {str(index): ids for index, ids in enumerate([*probes.token_ids.values(), *traced.values()])}
    identities = [identity(Prompt(name, "", token_ids=ids), None, ids) for name, ids in traced.items()]
    ran = Probes([], every, identities=probes.identities + identities)
    computed = engine_leg.report(file, probes) if engine_leg else LegReport()
    # Another model has another template and tokenizer too.
    return Legs(file, computed if _is_other_model(computed) else joined(before, computed), ran)


def _is_other_model(report: LegReport) -> bool:
    return any(each.finding.cause == "wrong_model" for each in report.faults)


def _before_computing(subject: Subject, engine: Backend | None, probes: Probes) -> LegReport:
    """What can be judged without a prompt's results."""
    file, source = subject.model, subject.source
    if isinstance(engine, ServerBackend):
        if found := other_file(engine):
            return LegReport([FileFault(found)], not_checked=["What the server computes: it has another file."])
        untold = ["The sizes of the server's model, which it does not tell."] * (engine.sizes is None)
        chats = [compare_chats(engine)] * ("logits" in file.graph)
        return joined(LegReport(not_checked=untold), compare_tokens(engine.client.encode, file, source, probes), *chats)
    if isinstance(engine, LlamaCppBackend) and engine.runner.build:
        # A build that cannot load the file is judged when it runs the first prompt.
        with suppress(EngineError):
            devices = LegReport(summary=[f"The build runs on {' and '.join(engine.runner.gpus) or 'the CPU'}."])
            return joined(devices, compare_tokens(engine.runner.encode, file, source, probes))
    return LegReport() if engine else NO_ENGINE


class _ForwardPasses:
    """Runs the source beside the file, to show where they first differ and what each fault costs."""

    def __init__(self, source: NativeModel, file: NativeModel) -> None:
        self._source, self._file, self._seen = source, file, LegReport()

    def run(self, prompt: str, token_ids: list[int], advance: Advance) -> dict[str, Array]:
        """Returns the file's outputs, which the engine leg needs too."""
        backends = NumpyBackend(self._source).sampling(), NumpyBackend(self._file).sampling()
        comparisons, expected, actual = compare_forward(*backends, prompt, token_ids, advance, every_tap=False)
        self._seen.comparisons += comparisons
        self._seen.add_outputs(
            "file", prompt, expected, actual, logit_rows(len(token_ids), self._file.extent.vocab_size)
        )
        return actual

    def report(self, stored: LegReport, probes: Probes) -> LegReport:
        """Returns the whole file leg, in which each fault of `stored` has its position and its cost."""
        report, forward = joined(stored, self._seen), self._seen.comparisons
        first = next((each for each in forward if not each.within_limit), None)
        report.faults = [
            replace(fault, finding=replace(fault.finding, position=first.position))
            if first and fault.finding.tap == first.tap
            else fault
            for fault in file_costs(self._source, self._file, stored.faults, probes.token_ids.values())
        ]
        report.layer_metrics["file.output_error"] = worst_by_layer(
            (each.tap, each.relative_error) for each in forward if role_of(each.tap) == "resid_post"
        )
        label = f"The file first differs at {first.tap}" if first else "The file agrees at every tap"
        label = "Quantization loss" if first and stored.is_only_rounded else label
        report.sum_up_distances("file", label, "the source")
        if first and self._is_unexplained(stored, probes.token_ids[first.prompt or ""]):
            report.skip(f"Why the file's pass differs from the source's at {first.tap}: no finding explains it.", True)
        return report

    def _is_unexplained(self, stored: LegReport, token_ids: list[int]) -> bool:
        """Whether a float file still differs once the source has its weights, and every setting that was warned of."""
        weights = self._file.weights
        if not all(each.warning for each in stored.faults) or any(
            block_size(x.stored.type) > 1 for x in weights.lazy.values()
        ):
            return False
        ops = {tap: op for each in stored.faults for tap, op in each.ops.items()}
        given = replace(self._source.with_ops(ops), weights=self._source.weights.changed(weights.lazy))
        # With equal steps and the same weights, there is nothing left to differ.
        if given.graph.steps == self._file.graph.steps:
            return False
        backends = NumpyBackend(given).sampling(), NumpyBackend(self._file).sampling()
        return not all(
            each.within_limit for each in compare_forward(*backends, "", token_ids, lambda _: None, False)[0]
        )
