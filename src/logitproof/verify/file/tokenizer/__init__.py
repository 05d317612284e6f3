"""Compares a file's tokenizer, stop tokens and chat templates with its source's."""
