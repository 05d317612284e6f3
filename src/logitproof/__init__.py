"""Tells whether a GGUF file and its engine compute the model they claim to. See `logitproof.api`."""

__version__ = "0.1.0"
