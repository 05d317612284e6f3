"""A network of transformers that holds no weights, and that can be run one block at a time."""

import math
import re
from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import ExitStack, suppress
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from logitproof.engines.any_family.lazy_tensor import Content, LazyTensor
from logitproof.engines.any_family.parameters import Parameter, find_parameters
from logitproof.engines.transformers_loading import empty_network, loading, read_config
from logitproof.errors import LogitproofError, NetworkError
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.formats.stored import ALL_ROWS, Array, Rows
from logitproof.graph.taps import EMBED_STAGE, layer_of
from logitproof.graph.weight_cache import WeightCache
from logitproof.graph.weights import KEPT_BYTES, Weight
from logitproof.model.checkpoint import is_of_media_encoder


@dataclass(frozen=True)
class PassState:
    """Holds all that a pass needs to go on after a stage. Running a stage never changes the state that it is given."""

    output: Any = None
    """What the latest block returned, or after the head, what the network did."""
    shared: Mapping[int | str, dict[Any, Any]] = field(default_factory=dict)
    """What the blocks have put into the dictionaries among their arguments, such as keys that they share."""


class _StageEnded(Exception):
    pass


class LazyNetwork:
    def __init__(self, folder: Path, weights: Mapping[str, Weight] | None = None, config: Any = None) -> None:
        """`weights` stand in for some of the checkpoint's tensors. This raises EngineError if they do not fit."""
        self.folder, stored = folder, read_checkpoint_tensors(folder) if any(folder.glob("*.safetensors")) else {}
        self._packed_by_row = {name for name, each in stored.items() if each.by_row}
        self.stored = {name: Weight(replace(each, shape=each.shape or (1,))) for name, each in stored.items()}
        self.tensors = self.stored | dict(weights or {})
        self.is_large = sum(each.decoded_bytes for each in self.tensors.values()) > KEPT_BYTES
        self.cache = WeightCache(KEPT_BYTES, permanent=not self.is_large, shared=True)
        self.parameters: dict[str, Parameter] = {}
        self._build(config or read_config(folder))

    def changed(self, config: Any = None, weights: Mapping[str, Weight] | None = None) -> Self:
        """Returns a network with another config or some other tensors, which shares this one's cache."""
        other = copy(self)
        if weights:
            other.tensors, other.parameters = self.tensors | dict(weights), {}
        other._build(config or self.config)
        return other

    def on_source(self) -> Self:
        """Returns the network with the checkpoint's own tensors."""
        other = copy(self)
        other.tensors, other.parameters = self.stored, {}
        other._build(self.config)
        return other

    @property
    def stages(self) -> range:
        return range(EMBED_STAGE, len(self.blocks) + 1)

    @property
    def rotated_sizes(self) -> list[int]:
        """Returns how many elements of a head each of its kinds of RoPE rotates."""
        tables = (each for name, each in self.module.get_decoder().named_buffers() if name.endswith("inv_freq"))
        return sorted({2 * len(each) for each in tables})

    def site_in_words(self, site: str) -> str:
        """Names a site of `WatchedNetwork` as transformers does."""
        if (layer := layer_of(site)) is not None:
            block = next(name for name, each in self.module.named_modules() if each is self.blocks[layer])
            site = block + site.removeprefix(f"blk.{layer}").replace(".resid_post", ".output")
        found = re.fullmatch(r"(?:embed\.|head\.)?(.*)\.(input|output)(?:\.(\d+))?(?:\.call(\d+))?", site)
        if not found:
            return "the logits" if site == "logits" else "the result"
        module, side, number, call = found.groups()
        which = f"{side} {int(number) + 1}" if number else f"the {side}"
        return f"{which} of {module}" + (f" in its call {call}" if call else "")

    def run_stage(self, token_ids: Sequence[int], stage: int, state: PassState | None = None, **more: Any) -> PassState:
        """Runs the embedding, one block or the head. `state` is what the stage before it returned.

        The network's own code runs from its start, so hooks outside the blocks are called in every stage. Earlier
        blocks only return what `state` holds, and call no hooks. `more` are further arguments of the network.
        """
        before = after = state or PassState()
        skipped = _cloned(before.output)

        def call(number: int, own_call: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal after
            arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
            shared = {key: each for key, each in arguments if isinstance(each, MutableMapping)}
            self.is_in_stage = number + 1 >= stage
            if number < stage:
                for key in shared.keys() & before.shared.keys():
                    shared[key].update(before.shared[key])
                return _cloned(before.output) if number == stage - 1 else skipped
            if number == stage:
                after = PassState(own_call(*args, **kwargs), {key: dict(each) for key, each in shared.items()})
            raise _StageEnded

        self.reads.clear()
        self.is_in_stage = stage <= 0
        with ExitStack() as stack, torch.no_grad(), suppress(_StageEnded):
            for number, block in enumerate(self.blocks):
                vars(block)["_call_impl"] = partial(call, number, block._call_impl)
                stack.callback(vars(block).pop, "_call_impl")
            try:
                after = PassState(self.module(input_ids=torch.tensor([list(token_ids)]), use_cache=False, **more))
            except (_StageEnded, LogitproofError, MemoryError, OSError):
                raise
            except Exception as error:  # A network that needs more than tokens fails in its own way.
                raise NetworkError(f"transformers could not run the model: {str(error)[:300]}") from error
        return after

    def _build(self, config: Any) -> None:
        self.config = config
        self.reads: dict[str, None] = {}
        """The parameters that the latest stage has used so far, in their order."""
        self.is_in_stage = False
        """False while `run_stage` only repeats what comes before its stage."""
        with loading(self.folder):
            self.module = empty_network(deepcopy(config))
            self.parameters = self.parameters or self._find_parameters()
            self._install()
            self.blocks = find_blocks(self.module, config.get_text_config().num_hidden_layers)
        self.gelus = [each for each in self.module.modules() if "gelu" in type(each).__name__.lower()]

    def _find_parameters(self) -> dict[str, Parameter]:
        found = find_parameters(self.module, self.tensors)
        found |= {name: _turned(x) for name, x in found.items() if self._packed_by_row & x.sources.keys()}
        # A head that is stored is used even where the config ties it, as in transformers.
        for tied in self.module.all_tied_weights_keys.items():
            if stored := next((found[name] for name in tied if name in found), None):
                found = dict.fromkeys(tied, stored) | found
        return found

    def _install(self) -> None:
        for name, empty in self.module.state_dict().items():
            owner, _, own_name = name.rpartition(".")
            module, parameter = self.module.get_submodule(owner), self.parameters.get(name)
            if parameter is None and ".pooler." in f".{name}" and not hasattr(self.module, "classifier"):
                # An embedding model's result does not go through its pooler, which some leave out.
                value = torch.zeros(empty.shape)
            elif parameter is None and is_of_media_encoder(name):
                value = torch.tensor(torch.nan).expand(empty.shape)
            elif parameter is None:
                raise ValueError(f"it has no {name}")
            elif math.prod(parameter.shape) != empty.numel() or (empty.ndim and parameter.shape != empty.shape):
                raise ValueError(f"{name} has the shape {parameter.shape}, and its config gives {tuple(empty.shape)}")
            elif empty.is_floating_point() and empty.ndim:
                value = LazyTensor.of(Content(name, parameter, self.cache, self.reads.setdefault, parameter.shape))
            else:
                value = _eager(parameter, empty)
            (module._parameters if own_name in module._parameters else module._buffers)[own_name] = value


def _eager(parameter: Parameter, empty: Tensor) -> Tensor:
    """Reads a scalar or a table of whole numbers. float32 cannot hold a large one exactly."""
    first, *others = parameter.sources.values()
    if type(first) is Weight and first.stored.type == "I64" and first.order is None and not others:
        return torch.tensor(first.stored.raw().view("<i8")).reshape(empty.shape).to(empty.dtype)
    return torch.tensor(parameter.rows(ALL_ROWS)).reshape(empty.shape).to(empty.dtype)


def _turned(packed: Parameter) -> Parameter:
    """Transposes each expert of a stack that is stored by rows only because it is packed."""
    count, height, width = packed.shape

    def rows(wanted: Rows) -> Array:
        numbers = np.arange(count * width)[wanted]
        first, last = numbers.min() // width, numbers.max() // width + 1
        experts = packed.rows(slice(first * height, last * height)).reshape(-1, height, width)
        return np.asarray(experts.swapaxes(1, 2).reshape(-1, height)[numbers - first * width])

    return Parameter((count, width, height), packed.sources, rows)


def find_blocks(network: Any, layers: int) -> list[Any]:
    lists = [x for x in network.get_decoder().modules() if isinstance(x, torch.nn.ModuleList) and len(x) == layers]
    if not lists:
        raise ValueError(f"it shows no list of its {layers} blocks")
    return list(max(lists, key=lambda each: len(list(each.modules()))))


def _cloned(output: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, output)
