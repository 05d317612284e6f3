"""Keeps a large source's forward passes, so that the quantized files of a release need not each repeat them.

Once two passes differ, only each block's output and the logits are compared. So a record needs no other tap beyond the
first block, within which a quantized file always differs.
"""

from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field

from logitproof.engines.shared_products import Pause
from logitproof.formats.stored import Array
from logitproof.formats.tensor_types import is_quantized
from logitproof.graph.graph import Graph
from logitproof.graph.taps import layer_of, role_of
from logitproof.model.model import NativeModel
from logitproof.model.sharing import is_sharing, shared, state_of

_KEPT_BYTES = 2**29


@dataclass
class SourcePasses:
    graph: Graph
    _records: dict[tuple[int, ...], dict[str, Array]] = field(default_factory=dict)
    """Each holds a prompt's taps, in the order of computation."""

    @staticmethod
    def of(source: NativeModel) -> "SourcePasses | None":
        """Returns None outside a release."""
        graph = source.graph
        # A source is fitted to each file's pooling, and cut to its vocabulary and its context.
        key = SourcePasses, state_of(source), source.settings.pooling, tuple(graph.weight_shapes.items())
        return shared(key, lambda: SourcePasses(graph)) if is_sharing() else None

    def kept(self, taps: Collection[str]) -> set[str]:
        return {tap for tap in taps if self.is_early(tap) or role_of(tap) == "resid_post" or tap in self.graph.outputs}

    def is_early(self, tap: str) -> bool:
        return self.graph.stage_of(tap) <= 0

    def can_serve(self, file: NativeModel, wanted: Mapping[str, set[str]], ids: Mapping[str, Sequence[int]]) -> bool:
        """Says whether the records hold the `wanted` taps of each prompt that such a file is likely to need."""
        is_rounded = any(is_quantized(x.stored.type) for name, x in file.weights.lazy.items() if layer_of(name) == 0)
        return is_rounded and all(
            self.kept(taps) <= self._records.get(tuple(ids[prompt]), {}).keys() for prompt, taps in wanted.items()
        )

    def replayed(self, token_ids: Sequence[int], taps: Collection[str]) -> Generator[Pause]:
        yield Pause({tap: value for tap, value in self._records[tuple(token_ids)].items() if tap in taps}, 0)

    def recording(self, token_ids: Sequence[int], live: Generator[Pause]) -> Generator[Pause]:
        """Passes on the pauses of `live`, and keeps its taps if it ends and they fit."""
        record: dict[str, Array] = {}
        for pause in live:
            if self._has_room(record):
                kept = self.kept(pause.taps)
                # A view would keep the products of all prompts alive.
                record |= {tap: value.copy() for tap, value in pause.taps.items() if tap in kept}
            yield pause
        if self._has_room(record):
            self._records[tuple(token_ids)] = record

    def _has_room(self, record: Mapping[str, Array]) -> bool:
        return sum(value.nbytes for each in (*self._records.values(), record) for value in each.values()) <= _KEPT_BYTES
