"""Writes the kit: a small model of every native family, made so that an engine's faults show."""
