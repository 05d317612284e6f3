"""The file leg: a GGUF against its source."""
