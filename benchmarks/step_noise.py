"""Measures the noise floor of each step profile and of the forward profile, and the smallest fault each catches."""

import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

from logitproof.backends.llamacpp.backend import LlamaCppBackend
from logitproof.backends.numpy_backend import NumpyBackend
from logitproof.backends.torch_backend import TorchBackend
from logitproof.backends.transformers_backend import TransformersBackend
from logitproof.checks.convert import convert
from logitproof.checks.parity import compare_backends
from logitproof.checks.probes import load_probes
from logitproof.checks.resolve import resolve_name
from logitproof.compare.steps import StepJudge
from logitproof.model.model import open_model

# Between them, these reach every profile: only the FFN's down projection is wide enough for blocks of 256.
FILES = (("f32", "f32"), ("f16", "f16"), ("bf16", "f32"), ("q8_0", "f32"), ("q4_k_m", "f32"), ("q4_1", "f32"))
LADDER = [step * 10.0**power for power in range(-6, 1) for step in (1, 2, 5)]


class Planter(StepJudge):
    """Also finds, for each profile, the smallest factor on a step's result that is caught at every one of its steps."""

    def __init__(self, reference, engine, smallest):
        super().__init__(reference, engine)
        self.smallest = smallest

    def compare(self, tap, prompt, expected, actual, inputs):
        compare = partial(super().compare, tap, prompt, expected, inputs=inputs)
        honest = compare(actual)
        while compare(actual * (1 + LADDER[self.smallest[honest.profile]])).within_limit:
            self.smallest[honest.profile] += 1
        emulated = f"{honest.profile}, emulated"
        while honest.emulated_limit and not compare(actual * (1 + LADDER[self.smallest[emulated]])).doubtful:
            self.smallest[emulated] += 1
        return honest


def report_steps(label, reference, engine, probes, smallest):
    judge = StepJudge(reference, engine)
    for prompt, token_ids in probes.token_ids.items():
        judge.judge(prompt, token_ids)
    Planter(reference, engine, smallest).judge(*next(iter(probes.token_ids.items())))
    for profile in sorted({each.profile for each in judge.comparisons}):
        worst = max((each for each in judge.comparisons if each.profile == profile), key=lambda each: each.error)
        emulated = max(each.emulated_error or 0 for each in judge.comparisons if each.profile == profile)
        suffix = f"; emulated {emulated:.1e}" if emulated else ""
        print(f"{profile:18} {label:28} {worst.error:.1e} at {worst.tap}{suffix}", flush=True)


def report_forward(label, reference, other, probes):
    metrics = compare_backends(reference, other, probes).metrics
    taps, logprobs = metrics["parity.max_tap_error"], metrics["parity.max_logprob_error"]
    print(f"{'forward':18} {label:28} taps {taps:.1e}, log-probabilities {logprobs:.1e}", flush=True)


def main():
    source = resolve_name("smollm2-135m").model
    probes = load_probes(None, source, None, 512)
    smallest = defaultdict(int)
    reference, exact = NumpyBackend(source), NumpyBackend(source, "float64")
    report_forward("numpy against float64", exact, reference, probes)
    report_steps("numpy against float64", exact, reference, probes, smallest)
    for engine in (TorchBackend(source), TransformersBackend(source)):
        report_steps(engine.name, reference, engine, probes, smallest)
    with tempfile.TemporaryDirectory() as folder:
        for type_name, cache_type in FILES:
            convert(source, Path(folder, f"{type_name}.gguf"), type_name)
            file = open_model(Path(folder, f"{type_name}.gguf"))
            with LlamaCppBackend(file, cache_type) as engine:
                report_steps(f"llamacpp {type_name}, {cache_type} cache", NumpyBackend(file), engine, probes, smallest)
    for profile, rung in smallest.items():
        print(f"{profile:18} smallest fault {LADDER[rung]:.0e}")


if __name__ == "__main__":
    main()
