"""Measures the perplexity by which `verify` judges a file without a source, on sound and on broken files."""

import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.record import Benchmark, run
from examples.leave_qk_in_source_order import leave_qk_in_source_order
from logitproof.engines.llamacpp.runner import Runner
from logitproof.evidence.resolve import resolve_name
from logitproof.model.model import open_model
from logitproof.publish.convert import convert
from logitproof.verify.file.perplexity import judge_perplexity, prose_ids


def measure_file(benchmark: Benchmark, name: str, path: Path, is_broken: bool) -> None:
    model = open_model(path)
    token_ids = prose_ids(model, model.extent.context_length)
    with closing(Runner(model, "f32")) as runner:
        report = judge_perplexity(token_ids, runner.logits(token_ids))
    benchmark.sample(name, report.metrics["file.perplexity"], "perplexity")
    benchmark.gate("exactly the broken files get the warning", bool(report.faults) == is_broken)


def measure_perplexities(benchmark: Benchmark) -> None:
    with tempfile.TemporaryDirectory() as folder:
        sound, broken = Path(folder, "sound.gguf"), Path(folder, "broken.gguf")
        for name in ("smollm2-135m", "smollm2-135m-instruct"):
            for type_name in ("q2_k", "f16"):
                convert(resolve_name(name).model, sound, type_name)
                measure_file(benchmark, f"{name}.{type_name}", sound, is_broken=False)
            leave_qk_in_source_order(sound, broken)
            measure_file(benchmark, f"{name}.qk_in_source_order", broken, is_broken=True)


if __name__ == "__main__":
    run(measure_perplexities, model="smollm2-135m")
