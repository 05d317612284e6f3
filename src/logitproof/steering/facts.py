"""What steering needs to know of a model, and whether a vector fits it."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from logitproof.errors import InputError
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.formats.stored import Array
from logitproof.formats.vectors import ATTENTION_WRITER, FFN_WRITER, HOOKS, RESIDUAL, Vector
from logitproof.graph.graph import PartKind
from logitproof.graph.operators import Norm
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.model.subject import GenericSubject, Subject

FINGERPRINT = "logitproof.model_fingerprint"
WRITERS: dict[PartKind | None, str] = {"attn": ATTENTION_WRITER, "ffn": FFN_WRITER}
ROLES = {RESIDUAL: "resid_post", FFN_WRITER: "ffn_out", ATTENTION_WRITER: "attn_out"}
_BY_TAP = {"residual": RESIDUAL} | {role: site for site, role in ROLES.items()}


@dataclass(frozen=True)
class Facts:
    family: str
    layers: int
    width: int
    streams: int = 1
    sites: tuple[str, ...] = HOOKS

    @property
    def default_hook(self) -> str:
        """Other readers take only the FFN's writer where there are several streams."""
        return FFN_WRITER if self.streams > 1 and FFN_WRITER in self.sites else RESIDUAL

    @property
    def default_layer(self) -> int:
        return max(1, self.layers // 2)

    def streams_at(self, site: str) -> int:
        return self.streams if site == RESIDUAL else 1

    def site(self, name: str) -> str:
        """Returns the site of that name. The name of its tap is accepted too."""
        if (site := _BY_TAP.get(name, name)) not in self.sites:
            raise InputError(f"{self.family} has no site {name!r}; choose among {', '.join(self.sites)}")
        return site

    def require_place(self, layer: int, hook: str, mode: str) -> None:
        if not 1 <= layer < self.layers:
            raise InputError(f"a vector can act at blocks 1 to {self.layers - 1} of this model, not at {layer}")
        if self.streams_at(self.site(hook)) > 1 and mode != "project":
            raise InputError(f"the residual of {self.family} has {self.streams} streams, which allow only project")

    def require_fitting(self, vectors: Sequence[Vector]) -> None:
        if len(vectors) > 1 and any(vector.mode == "project" for vector in vectors):
            raise InputError("a vector in project mode cannot be combined with another")
        for vector in vectors:
            widths = sorted({self.width, self.width * self.streams_at(vector.hook)})
            if vector.width not in widths:
                wanted = " or ".join(map(str, widths))
                raise InputError(f"the vector is for another model: its width is {vector.width}, not {wanted}")
            if not math.isfinite(vector.alpha) or abs(vector.alpha) > np.finfo(np.float32).max:
                raise InputError("alpha must be finite")
            for layer, direction in vector.directions.items():
                self.require_place(layer, vector.hook, vector.mode)
                if vector.mode == "project" and not direction.reshape(-1, self.width).any(axis=1).all():
                    raise InputError(f"direction.{layer} is zero, so there is nothing to project out")


def native_facts(model: NativeModel) -> Facts:
    graph = model.graph
    if "logits" not in graph:
        raise InputError(f"{model.path}: an encoder generates no text, so it cannot be steered")
    # Nemotron-H's blocks have one sublayer each, so neither writer is in all of them.
    counts = Counter(WRITERS.get(part.kind) for part in graph.parts)
    sites = tuple(site for site in HOOKS if site == RESIDUAL or counts[site] == graph.layers)
    return Facts(model.family.architecture, graph.layers, graph.width, graph.streams, sites)


def fingerprint(subject: Subject | GenericSubject) -> str:
    """Hashes the norms' gains, which no quantization changes and a full fine-tune does."""
    if not isinstance(model := subject.model, NativeModel):
        # A converter may shift or reorder the gains, so only the source's tell a checkpoint and its files alike.
        return _stored_fingerprint(subject.source if subject.source and subject.source.has_weights else model)
    norms = [
        step.tap
        for steps in model.graph.by_stage.values()
        for step in steps
        if isinstance(step.op, Norm) and step.weights
    ]
    # The final norm comes first, and then the first of each block.
    firsts = {model.graph.stage_of(tap): tap for tap in reversed(norms)}
    names = [firsts[stage] for stage in (model.graph.layers, *range(model.graph.layers))]
    return _hash(model.weights.lazy[name].values() for name in names)


def has_fingerprint(subject: Subject | GenericSubject, found: object) -> bool:
    """A vector may have been made without the source's weights, or before the family had a native reference."""
    return found == fingerprint(subject) or found == _stored_fingerprint(subject.model)


def _stored_fingerprint(model: ModelFiles) -> str:
    tensors = sorted((model.gguf.tensors if model.gguf else read_checkpoint_tensors(model.path)).items())
    return _hash(tensor.rows() for name, tensor in tensors if "norm" in name and len(tensor.shape) == 1)


def _hash(gains: Iterable[Array]) -> str:
    return hashlib.sha256(b"".join(gain.tobytes() for gain in gains)).hexdigest()
