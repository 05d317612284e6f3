"""Tells whether a file and an engine compute the model that they claim to."""
