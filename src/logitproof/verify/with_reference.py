"""Runs the prompts for both legs of a native family. The legs share the file's logits, a few prompts at a time."""

import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from logitproof.engines.base import Backend
from logitproof.engines.feeds import logit_rows
from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.probes import Probes, identity
from logitproof.engines.recorded import RecordedBackend
from logitproof.engines.reference import Reference
from logitproof.engines.server import ServerBackend
from logitproof.errors import EngineError
from logitproof.formats.prompts import Prompt
from logitproof.formats.stored import Array
from logitproof.formats.tensor_types import is_quantized
from logitproof.graph.taps import role_of
from logitproof.locations import cache_folder
from logitproof.model.model import NativeModel
from logitproof.model.subject import Subject
from logitproof.progress import Advance, progress_bar
from logitproof.results.findings import FileFault
from logitproof.results.result import worst_by_layer
from logitproof.verify.engine.coverage import thresholds
from logitproof.verify.engine.declarations import with_advice
from logitproof.verify.engine.first_token import compare_first_token
from logitproof.verify.engine.held_model import HeldModel, held_model
from logitproof.verify.engine.leg import EngineLeg
from logitproof.verify.engine.serving import compare_generation, compare_tokens, other_file
from logitproof.verify.file.costs import file_costs
from logitproof.verify.file.forward import compare_passes, outputs_together
from logitproof.verify.file.perplexity import judge_perplexity, prose_ids
from logitproof.verify.legs import NO_ENGINE, LegReport, Legs, joined, undecided

_MOST_TOKENS_TOGETHER, _MOST_LOGITS_TOGETHER = 1024, 2**27


def run_with_reference(
    subject: Subject,
    reference: Reference,
    engine: Backend | None,
    probes: Probes,
    stored: LegReport,
    allow: Collection[str] = (),
) -> Legs:
    """`reference` is the file's, `stored` is the file leg's report so far, and `allow` names the accepted causes."""
    model, source = subject.model, subject.source
    before = _before_computing(subject, engine, probes)
    passes = source and _ForwardPasses(source, reference)
    trace = engine if isinstance(engine, RecordedBackend) else None
    traced = {trace.path.name: trace.token_ids} if trace else {}
    held, engine_leg = HeldModel(model), None
    if engine and not _is_other_model(before):
        if source and not engine.computes_here:
            held = held_model(engine, reference, source, stored, max((traced or probes.token_ids).values(), key=len))
        engine_leg = EngineLeg(engine, reference.of(held.model), thresholds(model, source), allow)
    prose, perplexity = (
        prose_ids(model, probes.room) if probes.room and not source and "logits" in model.graph else [],
        None,
    )
    work = probes.tokens * bool(source) + (sum(map(len, traced.values())) or probes.tokens) * bool(engine_leg)
    with progress_bar("Running prompts", work * len(model.extent.stages)) as advance:
        for group in _groups(probes.token_ids, model):
            outputs = passes.run(group, advance) if passes else {}
            has_prose = not perplexity and prose in group.values()
            if not outputs and (has_prose or (len(group) > 1 and isinstance(engine, LlamaCppBackend))):
                outputs = outputs_together(reference.of(model).sampling(), group)
            if has_prose:
                logits = next(outputs[prompt]["logits"] for prompt in group if group[prompt] == prose)
                perplexity = judge_perplexity(prose, logits)
            if engine_leg and not traced:
                engine_leg.run(group, advance, outputs)
        if engine_leg and traced:
            engine_leg.run(traced, advance)
        if engine_leg:
            engine_leg.run_other_ways()

    file = passes.report(stored, probes) if passes else stored
    if prose:
        file = joined(file, perplexity or judge_perplexity(prose, reference.logits(prose)))
    every = {str(index): ids for index, ids in enumerate([*probes.token_ids.values(), *traced.values()])}
    identities = [identity(Prompt(name, "", token_ids=ids), None, ids) for name, ids in traced.items()]
    ran = Probes([], every, identities=probes.identities + identities)
    computed = joined(engine_leg.report(file, probes), LegReport(summary=held.notes)) if engine_leg else LegReport()

    def judge_again(declaring: RecordedBackend) -> LegReport:
        again = EngineLeg(declaring, reference.of(held.model), thresholds(model, source))
        again.run(traced, lambda _: None)
        return again.report(file, probes)

    if trace:
        computed = with_advice(computed, trace, reference.of(held.model), judge_again)
    if engine and not engine.computes_here:
        file = replace(file, faults=held.file_faults(file, computed, engine))
    # Another model has another template and tokenizer too.
    is_other_model = _is_other_model(computed) and "wrong_model" not in allow
    return Legs(file, computed if is_other_model else joined(before, computed), ran)


def _groups(prompts: Mapping[str, list[int]], model: NativeModel) -> list[dict[str, list[int]]]:
    """Prompts that go through each block together. A model that stays in memory takes them one by one."""
    graph, groups, room = model.graph, list[dict[str, list[int]]](), 0
    most = 0
    if model.weights.is_large:
        # The engine's taps of a group wait on disk, and take at most half of the free space.
        recordable = shutil.disk_usage(cache_folder()).free // (2 * 4 * sum(graph.widths.values()))
        most = min(_MOST_TOKENS_TOGETHER, _MOST_LOGITS_TOGETHER // graph.vocab_size, recordable)
    for prompt, token_ids in prompts.items():
        if len(token_ids) > room:
            groups.append({})
            room = most
        groups[-1][prompt] = token_ids
        room -= len(token_ids)
    return groups


def _is_other_model(report: LegReport) -> bool:
    return any(each.finding.cause == "wrong_model" for each in report.faults)


def _before_computing(subject: Subject, engine: Backend | None, probes: Probes) -> LegReport:
    """What can be judged without a prompt's results."""
    file, source = subject.model, subject.source
    if isinstance(engine, ServerBackend):
        if found := other_file(engine):
            return replace(undecided("What the server computes: it has another file."), faults=[FileFault(found)])
        untold = ["The sizes of the server's model, which it does not tell."] * (engine.sizes is None)
        tokens = compare_tokens(engine.client.encode, file, source, probes)
        return joined(LegReport(not_checked=untold), tokens, compare_generation(engine, source, probes))
    if isinstance(engine, RecordedBackend):
        return joined(compare_first_token(engine, source))
    if isinstance(engine, LlamaCppBackend) and engine.runner.build:
        # A build that cannot load the file is judged when it runs the first prompt.
        with suppress(EngineError):
            devices = LegReport(summary=[f"The build runs on {' and '.join(engine.runner.gpus) or 'the CPU'}."])
            return joined(devices, compare_tokens(engine.runner.encode, file, source, probes))
    return LegReport() if engine else NO_ENGINE


class _ForwardPasses:
    """Runs the source beside the file, to show where they first differ and what each fault costs."""

    def __init__(self, source: NativeModel, reference: Reference) -> None:
        self._source, self._file, self._seen = source, reference.model, LegReport()
        self._reference = reference.of(self._file).sampling()

    def run(self, prompts: Mapping[str, list[int]], advance: Advance) -> dict[str, dict[str, Array]]:
        """Returns the file's outputs for each prompt, which the engine leg needs too."""
        by_prompt = compare_passes(self._reference.of(self._source), self._reference, prompts, advance)
        for prompt, compared in by_prompt.items():
            self._seen.comparisons += compared.comparisons
            rows = logit_rows(len(prompts[prompt]), self._file.extent.vocab_size)
            self._seen.add_outputs("file", prompt, compared.expected, compared.actual, rows)
        return {prompt: compared.actual for prompt, compared in by_prompt.items()}

    def report(self, stored: LegReport, probes: Probes) -> LegReport:
        """Returns the whole file leg, in which each fault of `stored` has its position and its cost."""
        report, forward = joined(stored, self._seen), self._seen.comparisons
        first = next((each for each in forward if not each.within_limit), None)
        report.faults = [
            replace(fault, finding=replace(fault.finding, position=first.position))
            if first and fault.finding.tap == first.tap
            else fault
            for fault in file_costs(
                self._reference.of(self._source), self._file, stored.faults, probes.token_ids.values()
            )
        ]
        report.layer_metrics["file.output_error"] = worst_by_layer(
            (each.tap, each.relative_error) for each in forward if role_of(each.tap) == "resid_post"
        )
        label = (
            f"The file's forward pass first differs at {first.tap}"
            if first
            else "The file's forward pass agrees at every step"
        )
        label = "Quantization loss" if first and stored.is_only_rounded else label
        report.sum_up_distances("file", label, "the source")
        if first and self._is_unexplained(stored, probes.token_ids[first.prompt or ""]):
            report.skip(f"Why the file's pass differs from the source's at {first.tap}: no finding explains it.", True)
        return report

    def _is_unexplained(self, stored: LegReport, token_ids: list[int]) -> bool:
        """Whether a float file still differs once the source has its weights, and every setting that was warned of."""
        weights = self._file.weights
        if not all(each.warning for each in stored.faults) or any(
            is_quantized(x.stored.type) for x in weights.lazy.values()
        ):
            return False
        ops = {tap: op for each in stored.faults for tap, op in each.ops.items()}
        given = replace(self._source.with_ops(ops), weights=self._source.weights.changed(weights.lazy))
        # With equal steps and the same weights, there is nothing left to differ.
        if given.graph.steps == self._file.graph.steps:
            return False
        compared = compare_passes(self._reference.of(given), self._reference, {"": token_ids}, lambda _: None)[""]
        return not all(each.within_limit for each in compared.comparisons)
