"""Fills a network from a GGUF when the source has only its config, so that no weights can be compared.

Names and shapes leave a few possible origins for each parameter. Stage by stage, it takes those with which the
network's values come nearest to llama.cpp's.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from logitproof.engines.any_family.index import ValueIndex
from logitproof.engines.any_family.network import LazyNetwork, PassState, find_blocks
from logitproof.engines.any_family.values import ShownValues, token_axis, token_rows
from logitproof.engines.any_family.watched import EngineResult, WatchedNetwork
from logitproof.engines.transformers_loading import empty_network, loading, read_config
from logitproof.errors import InputError
from logitproof.formats.stored import ALL_ROWS, Array, Rows, StoredTensor
from logitproof.formats.thresholds import threshold
from logitproof.graph.step import Shape
from logitproof.graph.taps import layer_of
from logitproof.graph.weights import Weight
from logitproof.model.model import ModelFiles
from logitproof.progress import progress_bar
from logitproof.verify.file.weights.learned.recipe import SourcePool
from logitproof.verify.file.weights.learned.sources import EMBEDDING, HEAD
from logitproof.verify.network.origins import TensorOrigin, possible_origins, stated_count

_ROUNDS = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class _Constant(Weight):
    value: float

    def rows(self, rows: Rows = ALL_ROWS) -> Array:
        return np.broadcast_to(np.float32(self.value), (self.stored.row_count, self.shape[-1]))[rows].copy()


@dataclass(frozen=True, eq=False)
class _Kind:
    """One parameter of all the blocks that are built alike. They share one origin."""

    pools: Mapping[str, SourcePool]
    """Maps the parameter's name in each of those blocks to the file's tensors there."""
    origins: Sequence[TensorOrigin]

    @property
    def name(self) -> str:
        return next(iter(self.pools))

    def weights(self, origin: TensorOrigin) -> dict[str, Weight]:
        return {name: origin.weight(pool) for name, pool in self.pools.items()}


_Move = Mapping[_Kind, TensorOrigin]


class ConfigFit:
    def __init__(self, file: ModelFiles, folder: Path) -> None:
        """Starts with the likeliest origins."""
        self._file, self._folder, config = file, folder, read_config(folder)
        self._absent: set[str] = set()
        self.undecided: list[str] = []
        """The probe did not tell these parameters' origins from other possible ones."""
        if EMBEDDING not in (tensors := file.header.tensors):
            raise InputError(f"{file.path}: it has no {EMBEDDING}")
        # A converter may drop the rows by which a checkpoint pads its vocabulary.
        config.get_text_config().vocab_size = tensors[EMBEDDING].shape[0]
        with loading(folder):
            empty = empty_network(config)
            blocks = find_blocks(empty, config.get_text_config().num_hidden_layers)
        names = {module: name for name, module in empty.named_modules()}
        tables = {empty.get_input_embeddings(): EMBEDDING, empty.get_output_embeddings(): HEAD}
        weights = {f"{names[x]}.weight": Weight(tensors.get(y, tensors[EMBEDDING])) for x, y in tables.items() if x}
        self._kinds = list(self._find_kinds(empty, [f"{names[each]}." for each in blocks], weights))
        self._chosen = {kind: kind.origins[0] for kind in self._kinds}
        self.network = LazyNetwork(folder, weights | _weights(self._chosen), config)

    def fit(self, token_ids: Sequence[int], shown: ShownValues) -> LazyNetwork:
        """Takes all the values that llama.cpp computes on those tokens."""
        self._token_ids, self._index = token_ids, ValueIndex(shown.values, len(token_ids))
        state, open_kinds = None, {name: kind for kind in self._kinds for name in kind.pools}
        with progress_bar("Pairing the file's tensors", len(self.network.stages)) as advance:
            for stage in self.network.stages:
                with self.network.cache.for_one_block():
                    after = self.network.run_stage(token_ids, stage, state)
                    used = list(self.network.reads)
                    if absent := [name for name in used if name in self._absent]:
                        raise InputError(
                            f"{self._file.path}: no tensor fits transformers' {absent[0]} by its name and its shape; "
                            f"if {self._folder} has this model's config, give the whole checkpoint as --source"
                        )
                    if kinds := list(dict.fromkeys(open_kinds[name] for name in used if name in open_kinds)):
                        self._choose(kinds, stage, state)
                        after = self.network.run_stage(token_ids, stage, state)
                state, open_kinds = after, {name: kind for name, kind in open_kinds.items() if kind not in kinds}
                advance(1)
        # The cache is full of the origins that were tried.
        return LazyNetwork(self._folder, self.network.tensors, self.network.config)

    def _choose(self, kinds: Sequence[_Kind], stage: int, state: PassState | None) -> None:
        """Tries each change alone, in the order of computation, until none brings the values nearer."""
        best, margin = self._nearness(self.network, stage, state), threshold("from_config.least_gain")
        for _ in range(_ROUNDS):
            has_changed, tied = False, list[_Kind]()
            for proposed in self._moves(kinds):
                if not (move := {kind: each for kind, each in proposed.items() if each is not self._chosen[kind]}):
                    continue
                network = self.network.changed(weights=_weights(move))
                if (nearness := self._nearness(network, stage, state)) > best + margin:
                    self.network, best, has_changed = network, nearness, True
                    self._chosen |= move
                elif nearness > best - margin:
                    tied += move
            if not has_changed:
                break
        self.undecided += [kind.name for kind in dict.fromkeys(tied)]

    def _moves(self, kinds: Sequence[_Kind]) -> Iterator[_Move]:
        for kind in kinds:
            biases = [each for each in kinds if each.name == kind.name.removesuffix("weight") + "bias"]
            for origin in kind.origins:
                yield {kind: origin} | {bias: x for bias in biases for x in bias.origins if x.goes_with(origin)}
        for change in self._joint_changes():
            yield {kind: change(self._chosen[kind]) for kind in kinds}

    def _joint_changes(self) -> Iterator[Callable[[TensorOrigin], TensorOrigin]]:
        """Yields the reorderings that mend nothing unless they are made in several tensors at once."""
        config = self.network.config.get_text_config()
        if sizes := self.network.rotated_sizes:
            head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
            for rotated in sorted({head, *(size for size in sizes if size < head)}):
                yield partial(TensorOrigin.with_rope_pairs, head=head, rotated=rotated)
        keys = ("group_count", "time_step_rank", "inner_size")
        key_heads, value_heads, width = (stated_count(self._file.header, f"ssm.{key}") for key in keys)
        if 1 < key_heads < value_heads and value_heads % key_heads == 0:
            yield partial(TensorOrigin.with_values_by_turns, key_heads=key_heads, value_heads=value_heads, width=width)

    def _nearness(self, network: LazyNetwork, stage: int, state: PassState | None) -> float:
        """Adds up the digits to which each of the stage's values agrees with some value of llama.cpp's."""
        distances, tokens = [], len(self._token_ids)

        def visit(_: str, value: Array) -> None:
            axis = token_axis(value.shape, tokens)
            if axis is not None and (match := self._index.nearest(token_rows(value, axis))):
                distances.append(match.distance)

        WatchedNetwork(network, self._token_ids, EngineResult()).run(stage, state, visit)
        return float(-np.log10(np.clip(distances, threshold("from_config.equal_within"), 1)).sum())

    def _find_kinds(self, empty: Any, prefixes: Sequence[str], weights: dict[str, Weight]) -> Iterator[_Kind]:
        """Adds to `weights` the parameters that no tensor can hold."""
        shapes: dict[int | None, dict[str, Shape]] = defaultdict(dict)
        for name, tensor in empty.state_dict().items():
            block = next((number for number, prefix in enumerate(prefixes) if name.startswith(prefix)), None)
            if name not in weights:
                shapes[block][name if block is None else name.removeprefix(prefixes[block])] = (*tensor.shape,) or (1,)
        pools: dict[int | None, dict[str, StoredTensor]] = defaultdict(dict)
        for name, tensor in self._file.header.tensors.items():
            if name not in (EMBEDDING, HEAD):
                pools[block := layer_of(name)][name.removeprefix(f"blk.{block}.")] = tensor
        alike = defaultdict(list)
        for block, own in shapes.items():
            alike[*own.items(), frozenset((name, each.shape) for name, each in pools[block].items())].append(block)
        for blocks in alike.values():
            for name, origins in possible_origins(shapes[blocks[0]], pools[blocks[0]], self._file.header).items():
                names = {block: name if block is None else prefixes[block] + name for block in blocks}
                if origins:
                    yield _Kind({whole: pools[block] for block, whole in names.items()}, origins)
                else:
                    weights |= {whole: self._constant(whole, shapes[x][name], x) for x, whole in names.items()}

    def _constant(self, name: str, shape: Shape, block: int | None) -> Weight:
        """A single number may be stored as a key. Anything else must go unused, as a vision tower does."""
        keys, value = self._file.header.metadata, math.nan
        stated = [keys[key] for key in keys if key.endswith(name[name.rfind(".") :])]
        if shape == (1,) and len(stated) == 1 and np.size(stated[0]) in (1, self._file.extent.layers):
            value = float(np.resize(stated[0], self._file.extent.layers)[block or 0])
        else:
            self._absent.add(name)
        described = replace(self._file.header.tensors[EMBEDDING], name=name, type="F32", shape=shape)
        return _Constant(described, value=value)


def _weights(move: _Move) -> dict[str, Weight]:
    return {name: weight for kind, origin in move.items() for name, weight in kind.weights(origin).items()}
