"""A float32 GGUF and its source, open to planted faults."""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from gguf import GGUFValueType

from logitproof.formats.gguf_reader import ARCHITECTURE
from logitproof.formats.gguf_writer import PendingTensor, Uint64List
from logitproof.formats.stored import Array
from logitproof.graph.graph import Graph
from logitproof.graph.step import Op
from logitproof.graph.taps import layer_of
from logitproof.model.model import NativeModel

NOWHERE = -1
"""A planter returns this for a fault that is in no block, and None if the family cannot have the fault."""


@dataclass
class Draft:
    """Holds a GGUF and its source while a fault is planted in them."""

    source: Path
    scratch: Path
    random: Random
    graph: Graph
    keys: dict[str, Any]
    tensors: dict[str, Array]
    spoiled: list[str] = field(default_factory=list)
    """Tensors that get a NaN afterwards, because the quantizer refuses one."""
    blame: str = "file"
    """The engine is to blame where no GGUF could mend the difference."""
    is_warning: bool = False
    needs_quantizing: bool = False

    @classmethod
    def of(cls, model: NativeModel, source: Path, scratch: Path, random: Random) -> "Draft":
        tensors = {name: each.rows().reshape(each.shape).copy() for name, each in model.header.tensors.items()}
        wide = {
            key: Uint64List(x.value) for key, x in model.header.fields.items() if x.sub_type == GGUFValueType.UINT64
        }
        return cls(source, scratch, random, model.graph, {**model.header.metadata, **wide}, tensors)

    @property
    def architecture(self) -> str:
        return str(self.keys[ARCHITECTURE])

    @property
    def is_encoder(self) -> bool:
        return "logits" not in self.graph

    @property
    def has_latent_attention(self) -> bool:
        return "blk.0.latent" in self.graph

    def first(self, kind: type[Op], test: Callable[[Any], object] = lambda _: True) -> int | None:
        """Returns the first block with such an operator."""
        return next((layer_of(tap) for tap, op in self.graph.ops(kind).items() if test(op)), None)

    def pending(self) -> list[PendingTensor]:
        types = {name: ("I32", np.int32) if "tid2eid" in name else ("F32", np.float32) for name in self.tensors}
        values = {name: np.ascontiguousarray(each, types[name][1]) for name, each in self.tensors.items()}
        return [PendingTensor(name, types[name][0], each.shape, each.copy) for name, each in values.items()]

    def key(self, name: str) -> str:
        return name if name.startswith("tokenizer.") else f"{self.keys[ARCHITECTURE]}.{name}"

    def get(self, name: str) -> Any:
        return self.keys.get(self.key(name))

    def set(self, name: str, value: Any) -> None:
        self.keys[self.key(name)] = value
        if value is None:
            del self.keys[self.key(name)]

    def pick(self, pattern: str, test: Callable[[Array], bool] = lambda _: True) -> str | None:
        names = [name for name, values in self.tensors.items() if re.fullmatch(pattern, name) and test(values)]
        return self.random.choice(names) if names else None

    def edit_source(self, name: str, **changes: Any) -> None:
        self.write_to_source(name, json.loads((self.source / name).read_bytes()) | changes)

    def write_to_source(self, name: str, content: object) -> None:
        if not self.source.is_relative_to(self.scratch / "source"):
            shutil.rmtree(self.scratch / "source", ignore_errors=True)
            self.source = Path(shutil.copytree(self.source, self.scratch / "source"))
        (self.source / name).parent.mkdir(exist_ok=True)
        (self.source / name).write_text(json.dumps(content), encoding="utf-8")


FilePlanter = Callable[[Draft], int | None]
"""Returns the first block affected."""


def changed(draft: Draft, name: str | None, change: Callable[[Array], Array]) -> int | None:
    if name is None:
        return None
    draft.tensors[name] = change(draft.tensors[name])
    return block_of(name)


def block_of(name: str) -> int:
    return int(name.split(".")[1]) if name.startswith("blk.") else NOWHERE
