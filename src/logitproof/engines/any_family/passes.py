"""Takes prompts through a lazy network on the executor."""

import inspect
from collections.abc import Generator, Iterator, Sequence

from torch import Tensor

from logitproof.engines.any_family.network import LazyNetwork, PassState
from logitproof.engines.executor import run_to_end
from logitproof.graph.taps import EMBED_STAGE


def states_after(network: LazyNetwork, prompts: Sequence[Sequence[int]], depth: int) -> list[PassState]:
    """Runs the first `depth` blocks. Each block takes all prompts, in their order, before the next block does."""

    def one_pass(token_ids: Sequence[int]) -> Generator[PassState]:
        state = None
        for stage in range(EMBED_STAGE, depth):
            yield (state := network.run_stage(token_ids, stage, state))

    return list(run_to_end(dict(enumerate(map(one_pass, prompts))), [network.cache]).values())


def head_logits(network: LazyNetwork, token_ids: Sequence[int], state: PassState, last: int = 0) -> Tensor:
    """Returns the logits at the `last` positions, or at all, from the state after the last block."""
    can_skip = "logits_to_keep" in inspect.signature(network.module.forward).parameters
    more = {"logits_to_keep": last} if can_skip else {}
    logits: Tensor = network.run_stage(token_ids, len(network.blocks), state, **more).output.logits
    return logits[0, -last:]


def logits_of(network: LazyNetwork, prompts: Sequence[Sequence[int]], last: int = 0) -> Iterator[Tensor]:
    """Yields each prompt's logits at the `last` positions, or at all."""
    states = states_after(network, prompts, len(network.blocks))
    with network.cache.for_one_block():
        for token_ids, state in zip(prompts, states, strict=True):
            yield head_logits(network, token_ids, state, last)
