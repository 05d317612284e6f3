"""Runs the prompts for both legs of a native family. The legs share the file's logits, one prompt at a time."""

from dataclasses import replace

from logitproof.engines.base import Backend
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import Probes, identity
from logitproof.engines.recorded import RecordedBackend
from logitproof.formats.prompts import Prompt
from logitproof.formats.stored import Array
from logitproof.graph.taps import role_of
from logitproof.model.model import NativeModel
from logitproof.model.subject import Subject
from logitproof.progress import Advance, progress_bar
from logitproof.results.result import worst_by_layer
from logitproof.verify.engine.leg import EngineLeg
from logitproof.verify.file.costs import file_costs
from logitproof.verify.file.forward import compare_forward
from logitproof.verify.file.perplexity import judge_perplexity, prose_ids
from logitproof.verify.legs import NO_ENGINE, LegReport, Legs, joined


def run_with_reference(subject: Subject, engine: Backend | None, probes: Probes, stored: LegReport) -> Legs:
    """`stored` is the file leg's report so far."""
    model, source = subject.model, subject.source
    passes, engine_leg = source and _ForwardPasses(source, model), engine and EngineLeg(engine)
    traced = {engine.path.name: engine.token_ids} if isinstance(engine, RecordedBackend) else {}
    prose, perplexity = (
        prose_ids(model, probes.room) if probes.room and not source and "logits" in model.graph else [],
        None,
    )
    work = probes.tokens * bool(source) + (sum(map(len, traced.values())) or probes.tokens) * bool(engine)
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
    return Legs(file, engine_leg.report(file) if engine_leg else NO_ENGINE, ran)


class _ForwardPasses:
    """Runs the source beside the file, to show where they first differ and what each fault costs."""

    def __init__(self, source: NativeModel, file: NativeModel) -> None:
        self._source, self._file, self._seen = source, file, LegReport()

    def run(self, prompt: str, token_ids: list[int], advance: Advance) -> dict[str, Array]:
        """Returns the file's outputs, which the engine leg needs too."""
        backends = NumpyBackend(self._source), NumpyBackend(self._file)
        comparisons, expected, actual = compare_forward(*backends, prompt, token_ids, advance, every_tap=False)
        self._seen.comparisons += comparisons
        self._seen.add_outputs("file", prompt, expected, actual)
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
        return report
