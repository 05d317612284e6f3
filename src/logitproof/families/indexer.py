"""A mixin for the families in which an indexer chooses the keys that attention sees."""

from typing import Annotated

from logitproof.families.limits import Count, between
from logitproof.families.rope import WithRope
from logitproof.families.settings import key
from logitproof.layers.attention import head_problem
from logitproof.layers.indexer import Indexer

SELECTED, _INDEX_SIZE = "attention.indexer.top_k", "attention.indexer.key_length"


class WithIndexer(WithRope):
    index_heads: Count = key("index_n_heads", "attention.indexer.head_count", default=64)
    index_size: Count = key("index_head_dim", _INDEX_SIZE, default=128)
    selected: Annotated[int, between(1, 2**16)] = key("index_topk", SELECTED, default=2048)

    @property
    def indexer(self) -> Indexer:
        return Indexer(heads=self.index_heads, head_size=self.index_size, selected=self.selected)

    def check(self) -> None:
        super().check()
        self.refuse(head_problem(1, 1, self.index_size, self.rope.size), _INDEX_SIZE)
