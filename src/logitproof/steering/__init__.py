"""Calibrates a steering vector, and generates with one."""
