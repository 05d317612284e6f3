"""Compares two forward passes that each go their own way, so that error builds up as it does in use."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, wait
from contextlib import closing
from itertools import takewhile

import numpy as np

from logitproof.engines.base import Backend
from logitproof.engines.cores import side_by_side
from logitproof.engines.executor import block_by_block, run_to_end
from logitproof.engines.feeds import LONG_PROMPT, SLAB_OF_LOGITS
from logitproof.engines.lockstep import taps_by_stage
from logitproof.engines.reference import Reference
from logitproof.engines.shared_products import Pause, SharedProduct, answer, pausing_pass
from logitproof.formats.stored import Array, slices
from logitproof.graph.graph import Graph
from logitproof.graph.taps import role_of
from logitproof.model.model import NativeModel
from logitproof.progress import Advance
from logitproof.results.comparison import Comparison, compare_tap
from logitproof.verify.file.source_passes import SourcePasses
from logitproof.verify.tolerances import forward_profile


def compare_free(
    tap: str, prompt: str, expected: Array, actual: Array, profile: str, limit: float, *, brief: bool = False
) -> Comparison:
    # A first row of scores is one number, which may be near zero; softmax sees only absolute changes.
    least = 1.0 if role_of(tap) == "scores" else 0.0
    return compare_tap(
        "forward", tap, prompt, expected, actual, profile=profile, limit=limit, least_scale=least, brief=brief
    )


class PassComparison:
    """Compares the taps of two passes of one prompt, in the order of computation.

    Unless `every_tap`, only the blocks' outputs, the logits and the first difference are recorded.
    """

    def __init__(self, model: NativeModel, prompt: str, *, every_tap: bool) -> None:
        self._graph, self._prompt, self._every_tap, self._diverged = model.graph, prompt, every_tap, False
        self._brief = model.weights.is_large and not every_tap
        self._waiting: tuple[dict[str, Array], dict[str, Array]] = {}, {}
        self.comparisons: list[Comparison] = []
        self.expected: dict[str, Array] = {}
        self.actual: dict[str, Array] = {}
        """These two hold each side's logits and pooled vector, by tap."""

    def add(self, taps: Sequence[Mapping[str, Array]]) -> None:
        """Takes the next taps from the expected side and from the actual side."""
        for waiting, new in zip(self._waiting, taps, strict=True):
            waiting |= new
        expected, actual = self._waiting
        for tap in list(takewhile(actual.__contains__, expected)):
            self._compare(tap, expected.pop(tap), actual.pop(tap))

    def _compare(self, tap: str, expected: Array, actual: Array) -> None:
        always = self._every_tap or role_of(tap) == "resid_post" or tap in self._graph.outputs
        # Other heads or experts give some taps another shape.
        if expected.shape == actual.shape and (always or not (self._diverged or np.array_equal(expected, actual))):
            limit = forward_profile().tap_limit
            comparison = compare_free(tap, self._prompt, expected, actual, "forward", limit, brief=self._brief)
            self._diverged |= not comparison.within_limit
            if always or self._diverged:
                self.comparisons.append(comparison)
        if tap in self._graph.outputs:
            self.expected[tap], self.actual[tap] = expected, actual


def compare_passes(
    reference: Backend,
    other: Backend,
    prompts: Mapping[str, Sequence[int]],
    advance: Advance,
    *,
    every_tap: bool = False,
) -> dict[str, PassComparison]:
    """Runs the prompts on both backends side by side. Only our own references can take several prompts at once."""

    def compared(prompt: str, token_ids: Sequence[int]) -> Generator[PassComparison]:
        comparison = PassComparison(reference.model, prompt, every_tap=every_tap)
        taps = _common_taps(reference, other, len(token_ids))
        first, second = (taps_by_stage(side, token_ids, taps) for side in (reference, other))
        with closing(first), closing(second):
            for _ in reference.model.graph.stages:
                comparison.add(_next_of_each(pool, first, second))
                advance(len(token_ids))
                yield comparison
            # An engine raises its last errors as it ends.
            _next_of_each(pool, first, second)

    with side_by_side() as pool:
        passes = {prompt: compared(prompt, token_ids) for prompt, token_ids in prompts.items()}
        return run_to_end(passes, [reference.model.weights.cache, other.model.weights.cache])


def share_passes(
    file: Reference,
    source: Reference | None,
    prompts: Mapping[str, Sequence[int]],
    multiply: SharedProduct,
    advance: Advance,
) -> dict[str, PassComparison]:
    """Runs all prompts on the file, which is model 0 to `multiply`, and on its source. They share each product.

    Without a source, only the file's outputs are filled in.
    """
    graph, records = file.model.graph, SourcePasses.of(source.model) if source else None
    taps = {x: _common_taps(source, file, len(ids)) if source else _output_taps(graph) for x, ids in prompts.items()}
    if records and records.can_serve(file.model, taps, prompts):
        kept = {prompt: records.kept(taps[prompt]) for prompt in prompts}
        replayed = {prompt: records.replayed(ids, kept[prompt]) for prompt, ids in prompts.items()}
        compared = _share(file, replayed, prompts, kept, multiply, advance)
        firsts = (next((x.tap for x in each.comparisons if not x.within_limit), None) for each in compared.values())
        # A first difference at a later tap may lie among those that the records lack.
        if all(first and records.is_early(first) for first in firsts):
            return compared
    live = {prompt: pausing_pass(source, ids, taps[prompt]) for prompt, ids in prompts.items()} if source else {}
    if records:
        live = {prompt: records.recording(prompts[prompt], each) for prompt, each in live.items()}
    return _share(file, live, prompts, taps, multiply, advance)


def _share(
    file: Reference,
    source: Mapping[str, Generator[Pause]],
    prompts: Mapping[str, Sequence[int]],
    taps: Mapping[str, set[str]],
    multiply: SharedProduct,
    advance: Advance,
) -> dict[str, PassComparison]:
    """`source` holds the source's pass of each prompt, or nothing."""
    passes = {(0, prompt): pausing_pass(file, token_ids, taps[prompt]) for prompt, token_ids in prompts.items()}
    passes |= {(1, prompt): each for prompt, each in source.items()}
    compared = {prompt: PassComparison(file.model, prompt, every_tap=False) for prompt in prompts}
    with closing(block_by_block(passes, [], parallel=True)) as rounds:
        for pauses in rounds:
            for (number, prompt), pause in pauses.items():
                if source:
                    compared[prompt].add([pause.taps, {}] if number else [{}, pause.taps])
                else:
                    compared[prompt].actual |= pause.taps
                advance(0 if number else pause.ended_stages * len(prompts[prompt]))
            answer([(number, pause) for (number, _), pause in pauses.items()], multiply)
    return compared


def outputs_together(reference: Reference, prompts: Mapping[str, Sequence[int]]) -> dict[str, dict[str, Array]]:
    """Returns each prompt's logits, its pooled vector and what they are made from, by tap."""
    taps = _output_taps(reference.model.graph)
    passes = {prompt: taps_by_stage(reference, ids, taps) for prompt, ids in prompts.items()}
    return run_to_end(passes, [reference.model.weights.cache], parallel=True)


def all_logits(reference: Reference, outputs: Mapping[str, Array]) -> Iterator[Array]:
    """Yields each position's logits. If a pass has made only some, the output head runs again, a slab at a time."""
    graph, weights = reference.model.graph, reference.model.weights
    head = graph["logits"]
    x = outputs[head.inputs[0]]
    if len(outputs["logits"]) == len(x):
        yield from outputs["logits"]
        return
    made: list[Array] = []

    def keep(_: object, logits: Array) -> Array:
        made.append(logits)
        return logits

    for rows in slices(len(x), max(1, 2 * SLAB_OF_LOGITS // graph.vocab_size)):
        reference.run([head], weights, {head.inputs[0]: x[rows]}, np.arange(len(x))[rows], keep)
        yield from made.pop()


def _output_taps(graph: Graph) -> set[str]:
    return {tap for output in graph.outputs for tap in (output, *graph[output].inputs)}


def _next_of_each(pool: Executor, *sides: Generator[dict[str, Array]]) -> list[dict[str, Array]]:
    """Waits for all sides even if one fails, because a pass cannot be closed while it runs."""
    futures: list[Future[dict[str, Array]]] = [pool.submit(next, side, {}) for side in sides]
    wait(futures)
    return [each.result() for each in futures]


def _common_taps(reference: Backend, other: Backend, tokens: int) -> set[str]:
    first, second = (each.model.graph.idle_taps(each.model.graph.context_length) for each in (reference, other))
    common = (set(reference.taps()) & set(other.taps())) - (first & second)
    return {tap for tap in common if tokens <= LONG_PROMPT or not reference.model.graph[tap].op.per_head}
