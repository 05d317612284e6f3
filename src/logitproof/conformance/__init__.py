"""Judges an engine on all the models of a kit."""
