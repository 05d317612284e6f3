"""The peak memory of `verify` with both legs, summed over its processes, on a long prompt and a tiny model."""

import json
import tempfile
from pathlib import Path

from benchmarks.record import Benchmark, run
from logitproof.contract.planting.checkpoints import write_checkpoint
from logitproof.engines.probes import spread_ids
from logitproof.model.model import open_model
from logitproof.publish.convert import convert

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}


def measure(benchmark: Benchmark) -> None:
    for tokens, vocabulary in ((8192, 512), (2048, 150_000)):
        with tempfile.TemporaryDirectory() as folder:
            config = {"model_type": "llama", "vocab_size": vocabulary, "max_position_embeddings": 8192, **SIZES}
            source = write_checkpoint(Path(folder, "m"), config, seed=0)
            convert(open_model(source), path := Path(folder, "m.gguf"), "f32")
            (prompts := Path(folder, "p.jsonl")).write_text(json.dumps({"token_ids": spread_ids(vocabulary, tokens)}))
            options = ["--source", source, "--prompts", prompts, "--max-tokens", str(tokens), "--no-replay"]
            done = benchmark.with_peak_memory(f"{tokens}_tokens", "verify", path, *options)
            benchmark.gate("both legs pass", done.returncode == 0)


if __name__ == "__main__":
    run(measure, model="synthetic")
