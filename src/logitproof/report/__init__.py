"""A result, for people."""
