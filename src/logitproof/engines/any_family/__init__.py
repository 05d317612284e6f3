"""Runs a family that has no built-in steps in transformers, and pairs its values with those of an engine."""
