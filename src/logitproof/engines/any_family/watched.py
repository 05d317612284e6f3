"""Shows the inputs and the outputs of a network's modules, on one prompt."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from logitproof.engines.any_family.lazy_tensor import stored_types
from logitproof.engines.any_family.network import LazyNetwork, PassState
from logitproof.engines.any_family.pairing import Visit
from logitproof.formats.stored import Array
from logitproof.graph.taps import tap_name

Patch = Callable[[LazyNetwork], AbstractContextManager[Any]]
"""Changes how a network computes, for as long as the context lasts."""


@dataclass(frozen=True)
class Readout:
    """Says which of a network's results an engine gives."""

    pooling: str | None = None
    labels: tuple[int, ...] = ()
    """A reranker without a classifier scores by the probabilities of these tokens."""

    @property
    def tap(self) -> str:
        return "pooled" if self.pooling else "logits"


@dataclass(frozen=True)
class WatchedNetwork:
    network: LazyNetwork
    token_ids: Sequence[int]
    readout: Readout
    output_rows: Array | None = None
    patches: Sequence[Patch] = ()
    positions: Array | None = None

    @property
    def stages(self) -> range:
        """The embedding counts with the first block, because the network computes it again for that."""
        return self.network.stages[1:]

    def run(self, stage: int, state: PassState | None, visit: Visit) -> PassState:
        """Names each site after its module, as in `blk.3.mlp.up_proj.output`. A value is shown only once."""
        network, calls, seen = self.network, Counter[str](), dict[int, tuple[Tensor, int]]()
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
            state = network.run_stage(self.token_ids, stage, state, **self._arguments())
        if stage == self.stages[-1]:
            visit(self.readout.tap, self._result(state.output).numpy())
        return state

    def result(self, state: PassState) -> Array:
        """Returns the logits or the pooled vector, given the state after the head."""
        return self._result(state.output).numpy()  # type: ignore[no-any-return]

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
        if self.readout.pooling and hasattr(self.network.module, "lm_head"):
            arguments["output_hidden_states"] = True
        if self.positions is not None:
            arguments["position_ids"] = torch.tensor(self.positions)[None]
        return arguments

    def _result(self, output: Any) -> Tensor:
        pooling = self.readout.pooling
        if pooling is None:
            logits = output.logits[0]
            is_cut = self.output_rows is None or len(logits) == len(self.output_rows)
            return logits if is_cut else logits[torch.tensor(self.output_rows)]
        if pooling == "rank":
            labels = list(self.readout.labels)
            return output.logits[:, -1, labels].softmax(dim=-1) if labels else output.logits
        rows = (output.last_hidden_state if "last_hidden_state" in output else output.hidden_states[-1])[0]
        return {"mean": rows.mean(dim=0), "cls": rows[0], "last": rows[-1]}[pooling][None].clone()


def _is_activation(value: Any, buffers: set[int]) -> bool:
    """Says whether it may be overwritten. A view of a weight or a buffer outlasts the pass."""
    if type(value) is not Tensor or value.dtype != torch.float32 or not value.numel() or stored_types(value):
        return False
    is_repeated = any(size > 1 and not step for size, step in zip(value.shape, value.stride(), strict=True))
    return value.ndim > 1 and not is_repeated and id(value if value._base is None else value._base) not in buffers
