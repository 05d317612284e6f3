"""Measures the noise floor of each step profile and of the forward profile, on SmolLM2-135M and the built-in probes.

Also finds each step profile's smallest fault: the least of 1, 2, 5, 10... millionths by which a step's result can be
scaled and be caught, at every step of that profile, on the first probe.
"""

import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks.record import Benchmark, run
from logitproof.engines.base import Backend
from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import load_probes
from logitproof.engines.reference import Reference
from logitproof.engines.torch_backend import TorchBackend
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.evidence.resolve import resolve_name
from logitproof.formats.stored import Array
from logitproof.model.model import NativeModel, open_model
from logitproof.publish.convert import convert
from logitproof.results.comparison import Comparison
from logitproof.verify.judges.spans import Seen, spans_of
from logitproof.verify.judges.step_judge import StepJudge
from logitproof.verify.parity import compare_backends

# Weight and cache types that between them reach every profile.
FILES = (("f32", "f32"), ("f16", "f16"), ("bf16", "f32"), ("q8_0", "f32"), ("q4_k_m", "f32"), ("q4_1", "f32"))
LADDER = [step * 10.0**power for power in range(-6, 1) for step in (1, 2, 5)]


class Planter(StepJudge):
    def __init__(self, engine: Backend, rungs: Counter[str]) -> None:
        super().__init__(engine)
        self.rungs = rungs

    def compare(
        self, model: NativeModel, tap: str, prompt: str, expected: Array, actual: Array, seen: Seen
    ) -> Comparison:
        compare = partial(super().compare, model, tap, prompt, expected, seen=seen)
        honest = compare(actual)
        while compare(actual * (1 + LADDER[self.rungs[honest.profile]])).within_limit:
            self.rungs[honest.profile] += 1
        emulated = f"{honest.profile}.emulated"
        while honest.emulated_limit and not compare(actual * (1 + LADDER[self.rungs[emulated]])).doubtful:
            self.rungs[emulated] += 1
        return honest


def measure(benchmark: Benchmark) -> None:
    source = resolve_name("smollm2-135m").model
    probes = load_probes(None, source, None, 512)
    rungs: Counter[str] = Counter()

    def steps(label: str, reference: Reference, engine: Backend) -> None:
        judge = StepJudge(engine)
        spans = (span for prompt in probes.token_ids.items() for span in spans_of(engine, *prompt))
        comparisons = [each for span in spans for each in judge.judge(reference, span)]
        benchmark.gate(f"{label} passes", all(each.within_limit and not each.doubtful for each in comparisons))
        for profile in sorted({each.profile for each in comparisons}):
            judged = [each for each in comparisons if each.profile == profile]
            benchmark.sample(f"{profile}.{label}", max(each.error for each in judged), "relative error")
            if emulated := max(each.emulated_error or 0 for each in judged):
                benchmark.sample(f"{profile}.emulated.{label}", emulated, "relative error")
        for span in spans_of(engine, *next(iter(probes.token_ids.items()))):
            Planter(engine, rungs).judge(reference, span)

    reference, exact = NumpyBackend(source), NumpyBackend(source, "float64")
    whole = compare_backends(exact, reference, probes).metrics
    benchmark.sample("forward.taps", whole["parity.max_tap_error"], "relative error")
    benchmark.sample("forward.logprobs", whole["parity.max_logprob_error"], "nats")
    steps("numpy_against_float64", exact, reference)
    for engine in (TorchBackend(source), TransformersBackend(source)):
        steps(engine.name, reference, engine)
    with tempfile.TemporaryDirectory() as folder:
        for type_name, cache_type in FILES:
            convert(source, path := Path(folder, f"{type_name}.gguf"), type_name)
            with LlamaCppBackend(open_model(path), cache_type) as engine:
                steps(f"llamacpp_{type_name}", NumpyBackend(engine.model), engine)
    for profile, rung in rungs.items():
        benchmark.sample(f"{profile}.smallest_fault", LADDER[rung], "relative change")


if __name__ == "__main__":
    run(measure, model="smollm2-135m")
