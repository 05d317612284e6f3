"""Measures `verify` at real sizes, beside llama-perplexity and beside another checkout.

    python -m benchmarks.large_verify [PART ...] [--folder FOLDER] [--checkout CHECKOUT] [--only-prepare]

perplexity   llama-perplexity's two runs on 4 by 200 tokens of SmolLM2-1.7B-Instruct: f16, then Q4_K_M against that
both         `verify` of that Q4_K_M file against its checkpoint, on the same tokens
file         its file leg alone
engine       its engine leg alone, with no source
general      both legs with --reference transformers
checkout     both legs, as CHECKOUT does them
8b, 70b      both legs on random Q4_K weights with Llama 3.1's widths, in five blocks and in two
experts      the same with Qwen3-30B-A3B's widths and 128 experts, in two blocks
vocabulary   both legs on a tiny model with 262,144 tokens, on prompts of 512 tokens and of 5,000

Each is a whole command, which hashes its inputs anew. FOLDER keeps the inputs for the next time, and they take 20 GB.
Memory is the most that all processes held together, and `own` leaves out llama.cpp's. Disk counts temporary files.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.generated import LLAMA_8B, LLAMA_70B_IN_8_BLOCKS, llama_config, write_random_pair
from benchmarks.recipes import write_manual
from benchmarks.record import Benchmark, run
from logitproof.contract.planting.checkpoints import write_checkpoint
from logitproof.engines.cores import usable_cores
from logitproof.engines.probes import spread_ids
from logitproof.evidence.resolve import resolve_name
from logitproof.families.llama import Llama
from logitproof.families.qwen import Qwen3Moe
from logitproof.locations import PACKAGE
from logitproof.model.model import open_model
from logitproof.model.source_tokenizer import source_tokenizer
from logitproof.publish.convert import convert
from tests.tiny import LOGITPROOF, write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
PROMPTS, TOKENS = 4, 200
_EXPERTS = {"model_type": "qwen3_moe", "head_dim": 128, "moe_intermediate_size": 768, "num_experts": 128}
_EXPERTS |= {"num_experts_per_tok": 8, "norm_topk_prob": True}
# The head is tied, as SmolLM2's is, so that every weight takes part in a product.
WIDE = {
    "8b": (Llama, LLAMA_8B | {"num_hidden_layers": 5}),
    "70b": (Llama, LLAMA_70B_IN_8_BLOCKS | {"num_hidden_layers": 2}),
    "experts": (Qwen3Moe, llama_config(151936, 2048, 6144, 2, 32, 4) | _EXPERTS),
}
PARTS = ("perplexity", "both", "file", "engine", "general", "checkout", *WIDE, "vocabulary")


class Parts:
    def __init__(self, benchmark: Benchmark, scratch: Path, options: argparse.Namespace) -> None:
        self._benchmark, self._scratch, self._options = benchmark, scratch, options
        self._folder: Path = options.folder or scratch

    def measure(self, part: str) -> None:
        if part in WIDE:
            self._wide(part)
        elif part == "vocabulary":
            self._vocabulary()
        else:
            self._published(part)

    def _published(self, part: str) -> None:
        source, text = resolve_name(MODEL).model, self._scratch / "manual.txt"
        file = self._input("smollm2-1.7b-q4_k_m.gguf", lambda path: convert(source, path, "q4_k_m"))
        write_manual(text)
        text.write_text(text.read_text()[: 10 * PROMPTS * TOKENS])
        if part == "perplexity":
            exact = self._input("smollm2-1.7b-f16.gguf", lambda path: convert(source, path, "f16"))
            shared = ("-f", text, "-c", TOKENS, "--chunks", PROMPTS, "-t", usable_cores(), "-ngl", 0)
            program = ("llama-perplexity", *shared, "--kl-divergence-base", self._scratch / "source.kld")
            self._watch(part, [(*program, "-m", exact), (*program, "-m", file, "--kl-divergence")], os.environ)
            return
        ids = source_tokenizer(source).encode(text.read_text(), add_special=True)[: PROMPTS * TOKENS]
        options = () if part == "engine" else ("--source", source.path)
        options += ("--engine", "none") if part == "file" else ()
        options += ("--reference", "transformers") if part == "general" else ()
        self._verify(part, file, np.reshape(ids, (PROMPTS, TOKENS)).tolist(), *options)

    def _wide(self, part: str) -> None:
        (family, config), source = WIDE[part], self._folder / f"wide-{part}-bf16.gguf"
        config = config | {"tie_word_embeddings": True}
        file = self._input(f"wide-{part}-q4_k.gguf", lambda path: write_random_pair(family, config, source, path))
        ids = np.reshape(spread_ids(config["vocab_size"], PROMPTS * TOKENS), (PROMPTS, TOKENS))
        self._verify(part, file, ids.tolist(), "--source", source)

    def _vocabulary(self) -> None:
        config = llama_config(262144, 64, 96, 2, 4, 4) | {"max_position_embeddings": 8192}
        source = self._input("vocabulary", lambda path: write_checkpoint(path, config, seed=0))
        file = self._input("vocabulary.gguf", lambda path: convert(open_model(source), path, "f32"))
        for tokens in (512, 5000):
            options = ("--source", source, "--max-tokens", tokens)
            self._verify(f"vocabulary.{tokens}", file, [spread_ids(262144, tokens)], *options)

    def _input(self, name: str, make: Callable[[Path], object]) -> Path:
        if not (path := self._folder / name).exists():
            make(path)
            os.sync()
        return path

    def _verify(self, name: str, file: Path, prompts: list[list[int]], *options: object) -> None:
        if self._options.only_prepare:
            return
        code = self._options.checkout / "src" if name == "checkout" else PACKAGE.parent
        home = self._scratch / ("there" if name == "checkout" else "here")
        environment = os.environ | {"PYTHONPATH": str(code), "LOGITPROOF_HOME": str(home)}
        if not home.exists():
            # The first run in a workspace creates MLflow's database.
            subprocess.run([LOGITPROOF, "inspect", file], env=environment, capture_output=True, check=True)
        shutil.rmtree(home / "cache" / "file_hashes", ignore_errors=True)
        listed = write_jsonl(self._scratch / "prompts.jsonl", *({"token_ids": ids} for ids in prompts))
        command = (LOGITPROOF, "verify", file, "--prompts", listed, *options, "--no-replay", "--json")
        legs = json.loads(self._watch(name, [command], environment))["legs"]
        judged = [legs[name]] if name in legs else legs.values()
        self._benchmark.gate(f"{name} passes", set(judged) == {"pass"})
        weights = sum(each.size for each in open_model(file).stored_weights().values())
        if name in ("both", *WIDE):
            for key in (name, f"{name}.cpu"):
                self._benchmark.sample(f"{key}.for a weight", 1e9 * self._benchmark.samples[key][-1] / weights, "ns")
            self._benchmark.sample(f"{name}.size", file.stat().st_size / 1e6, "MB")

    def _watch(self, name: str, commands: Sequence[Sequence[object]], environment: Any) -> str:
        """Runs the commands in turn, samples what they take together, and returns what they printed."""
        if self._options.only_prepare:
            return ""
        peaks, start, before = np.zeros(3), time.perf_counter(), os.times()
        with tempfile.TemporaryFile("w+") as printed:
            for command in commands:
                process = psutil.Popen(
                    list(map(str, command)), stdout=printed, stderr=subprocess.DEVNULL, env=environment
                )
                while process.poll() is None:
                    with suppress(psutil.Error, OSError):
                        peaks = np.maximum(peaks, _held(process))
                    time.sleep(0.1)
                self._benchmark.gate(f"{name} exits 0", process.returncode == 0)
            self._benchmark.sample(name, time.perf_counter() - start, "s")
            self._benchmark.sample(f"{name}.cpu", sum(os.times()[2:4]) - sum(before[2:4]), "s")
            for key, peak in zip(("memory", "own memory", "disk"), peaks, strict=True):
                self._benchmark.sample(f"{name}.{key}", peak / 1e6, "MB")
            printed.seek(0)
            return printed.read()


def _held(process: psutil.Process) -> tuple[int, int, int]:
    """Returns the bytes in memory with the process's children and without them, and those in its nameless files."""
    own, files = process.memory_info().rss, map(os.stat, Path(f"/proc/{process.pid}/fd").iterdir())
    children = sum(each.memory_info().rss for each in process.children(recursive=True))
    return own + children, own, sum(each.st_size for each in files if not each.st_nlink)


def measure(benchmark: Benchmark) -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--checkout", type=Path)
    parser.add_argument("--only-prepare", action="store_true")
    options = parser.parse_args(sys.argv[1:])
    known = [part for part in PARTS if part != "checkout" or options.checkout]
    if not set(options.parts) <= set(known):
        parser.error(f"the parts are {', '.join(known)}")
    with tempfile.TemporaryDirectory() as scratch:
        parts = Parts(benchmark, Path(scratch), options)
        for part in options.parts or known:
            parts.measure(part)
    samples = benchmark.samples
    ratios = [("both", "perplexity"), ("file", "perplexity"), ("both", "checkout"), ("general", "both")]
    for ours, theirs in ratios + [(f"{part}.for a weight", "both.for a weight") for part in WIDE]:
        if ours in samples and theirs in samples:
            benchmark.sample(f"{ours} over {theirs}", np.mean(samples[ours]) / np.mean(samples[theirs]), "times")


if __name__ == "__main__":
    run(measure)
