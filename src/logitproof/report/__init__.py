"""A Result, for people."""
