"""The positions from which a model computes in another way, and how the built-in probes get past them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any

from logitproof.engines.base import Backend
from logitproof.engines.probes import Probes
from logitproof.formats.gguf_reader import ARCHITECTURE
from logitproof.formats.thresholds import threshold
from logitproof.graph.compression import OnGroups, Select, SparseAttention
from logitproof.graph.operators import Scores
from logitproof.graph.rope import Rope
from logitproof.graph.step import Op
from logitproof.model.checkpoint import read_checkpoint_config
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.model.tokenizer import text_config
from logitproof.results.findings import Finding, finding
from logitproof.verify.file.blame import ignored_window
from logitproof.verify.legs import LegReport

_LEAST_TOKENS_BEYOND = int(threshold("coverage.least_tokens_beyond"))


@dataclass(frozen=True, order=True)
class Boundary:
    position: int
    name: str
    counts_keys: bool = True
    """It takes that many tokens in the cache to reach it. If not, a short prompt at a late position does."""


def boundaries(*models: ModelFiles | None) -> list[Boundary]:
    """Returns the boundaries of all the models that lie within the first one's context."""
    found = {each for model in models if model for each in _of_model(model)}
    return sorted(each for each in found if models[0] and each.position < models[0].extent.context_length)


def _of_model(model: ModelFiles) -> Iterable[Boundary]:
    if isinstance(model, NativeModel):
        return [each for step in model.graph.steps for each in _of_operator(step.op)]
    if not model.gguf:
        return _of_config(text_config(read_checkpoint_config(model.path)))
    keys = model.gguf.metadata
    window = keys.get(f"{keys.get(ARCHITECTURE)}.attention.sliding_window")
    return [_window(window)] if type(window) is int and window > 0 else []


def _of_config(config: Mapping[str, Any]) -> Iterator[Boundary]:
    """Reads the keys that most families with such a boundary have."""
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    rope = {**config, **rope} if isinstance(rope, dict) else {}
    sizes = {
        "the sliding window of {:,} tokens": config.get("use_sliding_window", True) and config.get("sliding_window"),
        "the attention in chunks of {:,} tokens": config.get("attention_chunk_size"),
        "the indexer's choice among more than {:,} tokens": config.get("index_topk"),
        "LongRoPE's factors from position {:,}": "long_factor" in rope and rope.get("original_max_position_embeddings"),
    }
    yield from (Boundary(size, name.format(size)) for name, size in sizes.items() if type(size) is int and size > 0)


def _of_operator(op: Op) -> list[Boundary]:
    match op:
        case Scores():
            found = [_window(op.window)] if op.window else []
            if op.growth:
                name = f"the scaling of queries from position {op.growth_period:,}"
                found.append(Boundary(op.growth_period, name, counts_keys=False))
            return found
        case SparseAttention():
            return [_window(op.window)]
        case Rope() if op.long_factors:
            return [Boundary(op.long_after, f"LongRoPE's factors from position {op.long_after:,}", counts_keys=False)]
        case Select():
            return [Boundary(size := op.count * op.group_size, f"the indexer's choice among more than {size:,} tokens")]
        case OnGroups():
            return [Boundary(op.group_size - 1, f"the compression of {op.group_size:,} tokens")]
    return []


def _window(size: int) -> Boundary:
    return Boundary(size, f"the sliding window of {size:,} tokens")


def reaching(probes: Probes, wanted: Iterable[Boundary]) -> Probes:
    """Adds one long prompt to the built-in probes, which gets past every boundary that there is room for."""
    last = max((each.position for each in wanted if each.position + _LEAST_TOKENS_BEYOND <= probes.room), default=None)
    if probes.users_own or not probes.token_ids or last is None or last + _LEAST_TOKENS_BEYOND <= probes.longest:
        return probes
    # With enough of the keys outside the window, a fault shows even where only the logits do.
    count = min(probes.room, last + max(_LEAST_TOKENS_BEYOND, int(last * threshold("coverage.share_beyond"))))
    return probes.with_ids({"long": list(islice(cycle(chain(*probes.token_ids.values())), count))})


def unreached(wanted: Iterable[Boundary], tokens: int, last_position: int) -> list[Boundary]:
    """Returns the boundaries that lie beyond the `tokens` of the longest prompt, or beyond the last position."""
    return [each for each in wanted if (tokens - 1 if each.counts_keys else last_position) < each.position]


def coverage(
    wanted: Iterable[Boundary], prompts: Collection[list[int]], last_position: int, probes: Probes
) -> LegReport:
    """Reports what the prompts did not reach, and whether they showed too little for a pass."""
    report, is_built_in = LegReport(), probes.token_ids and not probes.users_own
    for each in unreached(wanted, max(map(len, prompts)), last_position):
        needed = each.position + _LEAST_TOKENS_BEYOND
        advice = f"--max-tokens {needed}" if is_built_in else f"a prompt of {needed:,} tokens"
        report.not_reached(each.name, f"{each.name[0].upper()}{each.name[1:]}: {advice} would reach it.")
    if all(len(set(each)) == 1 for each in prompts):
        report.inconclusive("Attention and positions: they show only in a prompt with at least two different tokens.")
    return report


def unseen_steps(engine: Backend) -> LegReport:
    """Reports the steps after the last tap of a trace that ends before the model's output."""
    report, graph = LegReport(), engine.model.graph
    if (last := engine.taps()[-1]) != graph.output:
        ends = (graph.by_stage[layer][-1].tap for layer in range(graph.layers))
        blocks = sum(graph.order_of(end) <= graph.order_of(last) for end in ends)
        # Entries under other names may well be the blocks that are missing.
        is_enough = blocks == graph.layers or (blocks > 0 and not engine.unknown_taps)
        advice = "Save each block's output as blk.N.resid_post, and logits."
        note = f"The steps after {last}, the trace's last tap. {advice}"
        report.not_reached(f"the steps after {last}", note, needed=not is_enough)
    return report


def unseen_window(engine: Backend) -> Finding | None:
    """Warns of a sliding window that the prompts were too short to test."""
    if not engine.own_prompts:
        return ignored_window(engine.model) if engine.is_llamacpp else None
    window, tokens = engine.model.graph.window, max(map(len, engine.own_prompts.values()))
    if not window or not tokens <= window < engine.model.extent.context_length:
        return None
    detail = f"The trace has {tokens:,} tokens, so it cannot show whether the engine applies the window of {window:,}."
    return finding("engine", "sliding_window", detail, remedy=f"Trace a prompt of more than {window:,} tokens.")
