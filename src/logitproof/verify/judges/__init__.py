"""Judges what an engine showed: one step alone, or several by their rounding noise, with or without a fault."""
