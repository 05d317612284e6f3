"""Shows the inputs and the outputs of a network's modules, on one prompt."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from logitproof.engines.any_family.lazy_tensor import stored_types
from logitproof.engines.any_family.network import LazyNetwork, PassState
from logitproof.engines.any_family.pairing import SiteVisit
from logitproof.formats.stored import Array
from logitproof.graph.taps import tap_name
from logitproof.graph.weights import Weight

Patch = Callable[[LazyNetwork], AbstractContextManager[Any]]
"""Changes how a network computes, for as long as the context lasts."""


@dataclass(frozen=True)
class EngineResult:
    """Says which of a network's results an engine gives."""

    pooling: str | None = None
    labels: tuple[int, ...] = ()
    """A reranker without a classifier scores by the probabilities of these tokens."""
    dense: Sequence[tuple[Weight, Weight | None]] = ()
    """The matrix and the bias of each layer that follows the pooling."""

    @property
    def tap(self) -> str:
        return "pooled" if self.pooling else "logits"


@dataclass(frozen=True)
class WatchedNetwork:
    network: LazyNetwork
    token_ids: Sequence[int]
    readout: EngineResult
    output_rows: Array | None = None
    patches: Sequence[Patch] = ()
    positions: Array | None = None

    @property
    def stages(self) -> range:
        """The embedding counts with the first block, because the network computes it again for that."""
        return self.network.stages[1:]

    def run(self, stage: int, state: PassState | None, visit: SiteVisit) -> PassState:
        """Names each site after its module, as in `blk.3.mlp.up_proj.output`. A value is shown only once."""
        network, calls, seen = self.network, Counter[str](), dict[int, tuple[Tensor, int]]()
        streams: list[Tensor] = []
        buffers = {id(each) for each in network.module.buffers()}

        def show(name: str, values: Any) -> None:
            if not network.is_in_stage:
                return
            calls[name] += 1
            for number, each in enumerate(x for x in tree_leaves(values) if _is_activation(x, buffers)):
                if seen.get(id(each), (None, -1))[1] != each._version:
                    seen[id(each)] = each, each._version
                    site = name + (f".{number}" if number else "")
                    visit(site + (f".call{calls[name]}" if calls[name] > 1 else ""), each.numpy())

        def before(name: str, _: Any, args: Any, kwargs: Any) -> None:
            show(f"{name}.input", (args, {key: x for key, x in kwargs.items() if isinstance(x, Tensor)}))

        def after(name: str, _: Any, __: Any, output: Any) -> None:
            show(f"{name}.resid_post" if name == f"blk.{stage}" else f"{name}.output", output)

        with ExitStack() as stack:
            for patch in self.patches:
                stack.enter_context(patch(network))
            for name, module in self._modules(stage):
                stack.enter_context(module.register_forward_pre_hook(partial(before, name), with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(after, name)))
            if self.readout.pooling not in (None, "rank"):
                base = network.module.base_model
                stack.enter_context(base.register_forward_hook(lambda _, __, output: streams.append(output[0])))
            state = network.run_stage(self.token_ids, stage, state, **self._arguments())
        if stage == self.stages[-1]:
            state = PassState(self._pooled(streams[0][0]) if streams else self._scores(state.output.logits))
            visit(self.readout.tap, self.result(state))
        return state

    def result(self, state: PassState) -> Array:
        """Returns the logits or the pooled vector, given the state after the head."""
        return np.asarray(state.output.numpy())

    def _modules(self, stage: int) -> Iterator[tuple[str, Any]]:
        blocks = self.network.blocks
        if stage < len(blocks):
            yield from ((tap_name(stage, name).rstrip("."), each) for name, each in blocks[stage].named_modules())
        if stage in (0, len(blocks)):
            outside = self.network.module.named_modules(memo={*blocks, self.network.module.get_output_embeddings()})
            yield from ((f"{'head' if stage else 'embed'}.{name}", each) for name, each in outside if name)

    def _arguments(self) -> dict[str, Any]:
        accepted, arguments = inspect.signature(self.network.module.forward).parameters, {}
        rows = [len(self.token_ids) - 1] if self.readout.pooling else self.output_rows
        if rows is not None and "logits_to_keep" in accepted:
            arguments["logits_to_keep"] = torch.tensor(rows)
        if self.positions is not None:
            arguments["position_ids"] = torch.tensor(self.positions)[None]
        return arguments

    def _scores(self, logits: Tensor) -> Tensor:
        if self.readout.pooling:
            labels = list(self.readout.labels)
            return logits[:, -1, labels].softmax(dim=-1) if labels else logits
        is_cut = self.output_rows is None or logits.shape[1] == len(self.output_rows)
        return logits[0] if is_cut else logits[0, torch.tensor(self.output_rows)]

    def _pooled(self, rows: Tensor) -> Tensor:
        vector = {"mean": rows.mean(dim=0), "cls": rows[0], "last": rows[-1]}[str(self.readout.pooling)][None].clone()
        for matrix, bias in self.readout.dense:
            vector = vector @ torch.tensor(matrix.values()).T + (torch.tensor(bias.values()) if bias else 0)
        return vector


def _is_activation(value: Any, buffers: set[int]) -> bool:
    """Says whether it may be overwritten. A view of a weight or a buffer outlasts the pass."""
    if type(value) is not Tensor or value.dtype != torch.float32 or not value.numel() or stored_types(value):
        return False
    is_repeated = any(size > 1 and not step for size, step in zip(value.shape, value.stride(), strict=True))
    return value.ndim > 1 and not is_repeated and id(value if value._base is None else value._base) not in buffers
