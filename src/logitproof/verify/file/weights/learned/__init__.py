"""Pairs a checkpoint's tensors with a GGUF's by their values, with no knowledge of the family."""

from logitproof.verify.file.weights.learned.changes import TensorChange
from logitproof.verify.file.weights.learned.learned_map import LearnedMap, learn_map

__all__ = ["LearnedMap", "TensorChange", "learn_map"]
