"""The positions from which a model computes in another way, and how the built-in probes get past them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice

from logitproof.engines.base import Backend
from logitproof.engines.probes import Probes, identity
from logitproof.engines.recorded import RecordedBackend
from logitproof.formats.gguf_reader import ARCHITECTURE
from logitproof.formats.prompts import Prompt
from logitproof.graph.compression import OnGroups, Select, SparseAttention
from logitproof.graph.operators import Scores
from logitproof.graph.rope import Rope
from logitproof.graph.step import Op
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.results.findings import Finding, finding
from logitproof.verify.engine.spans import Span
from logitproof.verify.file.blame import ignored_window
from logitproof.verify.legs import LegReport

LEAST_TOKENS_BEYOND = 16
ONE_TOKEN = "Attention and positions: they show only in a prompt with at least two different tokens."


@dataclass(frozen=True, order=True)
class Threshold:
    position: int
    name: str
    counts_keys: bool = True
    """Whether it takes that many tokens in the cache. If not, a short prompt at a late position reaches it."""


def thresholds(*models: ModelFiles | None) -> list[Threshold]:
    """Those within the first model's context."""
    found = {each for model in models if model for each in _of_model(model)}
    return sorted(each for each in found if models[0] and each.position < models[0].extent.context_length)


def _of_model(model: ModelFiles) -> Iterable[Threshold]:
    if isinstance(model, NativeModel):
        return [each for step in model.graph.steps for each in _of_operator(step.op)]
    keys = model.gguf.metadata if model.gguf else {}
    window = keys.get(f"{keys.get(ARCHITECTURE)}.attention.sliding_window")
    return [_window(window)] if type(window) is int and window > 0 else []


def _of_operator(op: Op) -> list[Threshold]:
    match op:
        case Scores():
            growth = Threshold(op.growth_period, f"the scaling of queries from position {op.growth_period:,}", False)
            return [_window(op.window or 0)] * bool(op.window) + [growth] * bool(op.growth)
        case SparseAttention():
            return [_window(op.window)]
        case Rope() if op.long_factors:
            return [Threshold(op.long_after, f"LongRoPE's factors from position {op.long_after:,}", False)]
        case Select():
            return [
                Threshold(size := op.count * op.group_size, f"the indexer's choice among more than {size:,} tokens")
            ]
        case OnGroups():
            return [Threshold(op.group_size - 1, f"the compression of {op.group_size:,} tokens")]
    return []


def _window(size: int) -> Threshold:
    return Threshold(size, f"the sliding window of {size:,} tokens")


def reaching(probes: Probes, wanted: Iterable[Threshold]) -> Probes:
    """Adds one long prompt to the built-in probes, which gets past every threshold that there is room for."""
    fitting = [each.position for each in wanted if each.position + LEAST_TOKENS_BEYOND <= probes.room]
    if probes.users_own or not (probes.token_ids and fitting) or max(fitting) + LEAST_TOKENS_BEYOND <= probes.longest:
        return probes
    # With a ninth of the keys outside the window, a fault shows even where only the logits do.
    count = min(probes.room, max(fitting) + max(LEAST_TOKENS_BEYOND, max(fitting) // 8))
    prompt = Prompt("long", "", token_ids=list(islice(cycle(chain(*probes.token_ids.values())), count)))
    ids = prompt.token_ids or []
    return replace(
        probes,
        token_ids=probes.token_ids | {prompt.name: ids},
        identities=[*probes.identities, identity(prompt, None, ids)],
    )


def unreached(wanted: Iterable[Threshold], tokens: int, last_position: int) -> list[Threshold]:
    """`tokens` are those of the longest prompt."""
    return [each for each in wanted if (tokens - 1 if each.counts_keys else last_position) < each.position]


def how_to_reach(threshold: Threshold, probes: Probes) -> str:
    needed = threshold.position + LEAST_TOKENS_BEYOND
    built_in = probes.token_ids and not probes.users_own
    advice = f"--max-tokens {needed} would reach it" if built_in else f"a prompt of {needed:,} tokens would reach it"
    return f"{threshold.name[0].upper()}{threshold.name[1:]}: {advice}."


def coverage(
    engine: Backend, wanted: Iterable[Threshold], prompts: Sequence[Span], last_position: int, probes: Probes
) -> LegReport:
    """What the prompts and the engine's taps left unseen, and whether too little was seen for a pass."""
    report, graph = LegReport(), engine.model.graph
    for each in unreached(wanted, max(len(each.token_ids) for each in prompts), last_position):
        report.miss(each.name, how_to_reach(each, probes))
    if sampled := [len(each.sample.positions) for each in prompts if each.sample]:
        report.skip(f"The logits of a long prompt, at all but {min(sampled):,} of its positions.")
    if all(len(set(each.token_ids.tolist())) == 1 for each in prompts):
        report.skip(ONE_TOKEN, needed=True)
    if isinstance(engine, RecordedBackend) and (last := engine.taps()[-1]) != graph.output:
        ends = (graph.by_stage[layer][-1].tap for layer in range(graph.layers))
        blocks = sum(graph.order_of(end) <= graph.order_of(last) for end in ends)
        # Entries under other names may well be the blocks that are missing.
        is_enough = blocks == graph.layers or (blocks > 0 and not engine.other_entries)
        note = (
            f"The steps after {last}, the trace's last tap. Save each block's output as blk.N.resid_post, and logits."
        )
        report.miss(f"the steps after {last}", note, needed=not is_enough)
    return report


def unseen_window(engine: Backend) -> Finding | None:
    """Warns of a sliding window that the prompts were too short to test."""
    if not isinstance(engine, RecordedBackend):
        return ignored_window(engine.model) if engine.name in ("llamacpp", "server") else None
    window, tokens = engine.model.graph.window, len(engine.token_ids)
    if not window or not tokens <= window < engine.model.extent.context_length:
        return None
    detail = f"The trace has {tokens:,} tokens, so it cannot show whether the engine applies the window of {window:,}."
    return finding("engine", "sliding_window", detail, remedy=f"Trace a prompt of more than {window:,} tokens.")
