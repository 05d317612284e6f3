"""The engine leg: an engine against a reference, on the same file."""
