"""Verifies the three SmolLM2 models as f32, Q8_0 and Q4_K_M, with both legs and the built-in probes.

Then plants four faults in SmolLM2-135M-Instruct's Q4_K_M file, and three in transformers running that file's weights,
of which only the block outputs and logits of the first probe are shown. Each must be the only finding.
"""

import tempfile
from functools import partial
from pathlib import Path
from random import Random

from benchmarks.record import Benchmark, run
from examples.leave_qk_in_source_order import leave_qk_in_source_order
from logitproof import api
from logitproof.contract.planting import in_engines
from logitproof.engines.probes import load_probes
from logitproof.evidence.resolve import resolve_name
from logitproof.formats.traces import write_trace
from logitproof.graph.taps import role_of
from logitproof.model.model import open_model
from tests.tiny import rewrite_gguf

MODELS = ("smollm2-135m", "smollm2-360m-instruct", "smollm2-135m-instruct")
IN_THE_FILE = {
    "rope_pairing": leave_qk_in_source_order,
    "norm_epsilon": partial(rewrite_gguf, keys={"llama.attention.layer_norm_rms_epsilon": 1e-6}),
    "rope_base": partial(rewrite_gguf, keys={"llama.rope.freq_base": None}),
    "pretokenizer": partial(rewrite_gguf, keys={"tokenizer.ggml.pre": "llama-bpe"}),
}
IN_THE_ENGINE = {
    "rope_pairing": in_engines.neighbours_rotated,
    "norm_epsilon": in_engines.another_epsilon,
    "rope_base": in_engines.another_base,
}


def measure(benchmark: Benchmark) -> None:
    def require_named(blame: str, cause: str, result: api.Result) -> None:
        found = [(each.blame, each.cause) for each in result.findings]
        benchmark.gate(f"{blame}: {cause} is the only finding, of {found}", found == [(blame, cause)])
        for each in result.findings[:1]:
            benchmark.sample(f"{blame}.{cause}.kl", each.kl or 0, "nats")

    with tempfile.TemporaryDirectory() as folder:
        sound, broken, trace = (Path(folder, name) for name in ("sound.gguf", "broken.gguf", "trace.npz"))
        for model in MODELS:
            for type_name in ("f32", "q8_0", "q4_k_m"):
                api.convert(model, sound, type=type_name)
                result = api.verify(sound, source=model)
                benchmark.gate(f"{model} passes as {type_name}", result.headline.startswith("engine: pass; file: pass"))
                benchmark.sample(f"{model}.{type_name}.kl", result.metrics["file.mean_kl"], "nats")
        for cause, plant in IN_THE_FILE.items():
            plant(sound, broken)
            require_named("file", cause, api.verify(broken, source=MODELS[-1]))
        source = resolve_name(MODELS[-1]).model
        token_ids = next(iter(load_probes(None, source, None, 512).token_ids.values()))
        for cause, planter in IN_THE_ENGINE.items():
            bench = in_engines.Bench(source, open_model(sound), Random(1))
            with bench.patches:
                planter(bench)
                taps = [tap for tap in bench.engine.taps() if role_of(tap) in ("resid_post", "logits")]
                write_trace(trace, token_ids, bench.engine.trace(token_ids, taps))
            require_named("engine", cause, api.verify(sound, engine=trace))


if __name__ == "__main__":
    run(measure)
