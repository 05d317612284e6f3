"""Sweeps all 270 heads of SmolLM2-135M on 4 by 64 tokens in float32, here and with each peer, one after another.

python -m benchmarks.head_sweep PEERS_PYTHON

PEERS_PYTHON has torch, transformers, nnsight and transformer-lens. Every peer runs all heads. Our command runs before
them, and our sweep after. The whole command includes start-up, hashing, plots and logging to an existing MLflow store,
and is held against a peer's sweep alone, without its start-up.

Then `api.ablate(top=10)` and attribution patching each look for the ten largest, on three texts. That call also opens
the model and writes a report, so its screening is timed alone too, as the peers' sweeps are.
"""

import inspect
import json
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

from benchmarks.peers import PEERS, shares_of_bound
from benchmarks.record import Benchmark, run
from logitproof import api
from logitproof.ablation.components import Component, select_components
from logitproof.ablation.estimates import estimate
from logitproof.ablation.screening import candidates, screen
from logitproof.ablation.sweep.engine import sweep
from logitproof.ablation.task import Task
from logitproof.engines.probes import load_probes
from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.matrices import Matrix
from logitproof.evidence.resolve import resolve_name
from logitproof.model.model import NativeModel
from logitproof.model.source_tokenizer import source_tokenizer
from tests.tiny import write_jsonl

TOP = 10


def story_prompts(model: NativeModel, count: int, length: int) -> list[list[int]]:
    """Overlapping stretches of the longest built-in probe."""
    story = max(load_probes(None, model, None, 2048).token_ids.values(), key=len)
    return [story[first : first + length] for first in np.linspace(0, len(story) - length, count, dtype=int)]


def other_prompts(model: NativeModel) -> dict[str, list[list[int]]]:
    """4 by 64 tokens of Python's manual, and of its source."""
    texts = {"manual": topics["execmodel"], "code": inspect.getsource(textwrap.TextWrapper._wrap_chunks)}
    encode = partial(source_tokenizer(model).encode, add_special=False)
    return {name: np.reshape(encode(text)[:256], (4, 64)).tolist() for name, text in texts.items()}


def by_peer(benchmark: Benchmark, python: str, name: str, *arguments: object) -> list[float]:
    command = [python, "-P", Path(__file__).with_name("peers.py"), name, *map(str, arguments)]
    answer = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    benchmark.sample(name, answer["seconds"], "s")
    return answer["effects"]


def screened(benchmark: Benchmark, name: str, model: NativeModel, prompts: Path) -> list[float]:
    """The KL of each head that `--top` measures, and 0 for the others."""
    work = partial(api.ablate, model.path, components="head", top=TOP, prompts=prompts)
    result = benchmark.timed(name, work).as_dict()
    benchmark.sample(f"{name}.measured", result["metrics"]["measured_components"], "heads")
    return [row["kl"] * row["exact"] for row in result["components"]]


def screening_alone(model: NativeModel, prompts: list[list[int]], heads: list[Component]) -> None:
    device = Device("cpu")
    estimates = candidates(model.graph, heads, estimate(model, Task(prompts), heads, (), device), TOP)
    screen(estimates, TOP, lambda branches: sweep(model, Task(prompts), branches, device))


def largest(effects: Sequence[float]) -> set[int]:
    return set(np.argsort(effects)[-TOP:].tolist())


def product_rates() -> dict[str, float]:
    """The best of 30 products of the FFN's shape, in GFLOP/s."""
    x, weight, rates = torch.randn(1024, 576), torch.randn(1536, 576), {}
    for name, product in (("default", partial(torch.nn.functional.linear, weight=weight)), ("ours", Matrix(weight))):
        for _ in range(30):
            start = time.perf_counter()
            product(x)
            rates[name] = max(rates.get(name, 0), 2e-9 * len(x) * weight.numel() / (time.perf_counter() - start))
    return rates


def needed_gigaflop(model: NativeModel, tokens: int) -> float:
    """The products from each head's own FFN on, and those of one intact pass."""
    spec = model.settings
    ffn, head = 3 * spec.ffn_width, spec.vocab_size
    block = ffn + 2 * (spec.heads + spec.kv_heads) * spec.head_size
    branches = sum(spec.heads * (ffn + later * block + head) for later in range(spec.layers))
    return 2e-9 * tokens * spec.width * (branches + spec.layers * block + head)


def measure(benchmark: Benchmark) -> None:
    model = resolve_name("smollm2-135m").model
    prompts, heads = story_prompts(model, 4, 64), select_components(model.graph, ["head"])
    with tempfile.TemporaryDirectory() as folder:
        file = write_jsonl(Path(folder, "p.jsonl"), *({"token_ids": ids} for ids in prompts))

        options = ("--components", "head", "--prompts", file, "--no-replay", "--json")
        done = benchmark.command("command", "ablate", model.path, *options)
        kls = [row["kl"] for row in json.loads(done.stdout)["components"]]
        for name in PEERS:
            shares = shares_of_bound(kls, by_peer(benchmark, sys.argv[1], name, model.path, file))
            benchmark.sample(f"{name}.worst_kl_gap", shares.max(), "of 1e-5 + 0.1%")
            benchmark.gate(f"every KL is {name}'s", shares.max() <= 1)
        benchmark.timed("sweep", lambda: sweep(model, Task(prompts), heads, Device("cpu")))
        for name, own in (texts := {"story": prompts, **other_prompts(model)}).items():
            file = write_jsonl(file, *({"token_ids": ids} for ids in own))
            exact = kls if own is prompts else sweep(model, Task(own), heads, Device("cpu")).effects.means()
            found = screened(benchmark, f"top.{name}", model, file)
            benchmark.timed(f"screening.{name}", partial(screening_alone, model, own, heads))
            scores = by_peer(benchmark, sys.argv[1], "attribution", model.path, file)
            benchmark.sample(f"top.{name}.found", hits := len(largest(found) & largest(exact)), f"of {TOP}")
            benchmark.sample(f"attribution.{name}.found", len(largest(scores) & largest(exact)), f"of {TOP}")
            benchmark.gate("the screening misses at most one", hits >= TOP - 1)
    fastest, rates = min(benchmark.samples[name][0] for name in PEERS), product_rates()
    for name in ("sweep", "command", *(f"{way}.{text}" for way in ("screening", "top") for text in texts)):
        benchmark.sample(f"{name}.speedup", fastest / np.median(benchmark.samples[name]), "times")
    for name, rate in rates.items():
        benchmark.sample(f"product.{name}", rate, "GFLOP/s")
    reached = needed_gigaflop(model, 4 * 64) / np.median(benchmark.samples["sweep"])
    benchmark.sample("share_of_best_product_rate", reached / max(rates.values()), "")


if __name__ == "__main__":
    run(measure, model="smollm2-135m")
