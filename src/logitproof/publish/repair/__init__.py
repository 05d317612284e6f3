"""Mends in a GGUF what its source can mend."""
