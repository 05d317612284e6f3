"""Calibrating a steering vector, and generating with one."""
