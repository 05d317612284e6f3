"""Compares a file's tensors with its source's."""
