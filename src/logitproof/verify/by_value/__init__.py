"""Judges an engine against transformers, on values that were paired without names, and explains a difference."""
