"""Gives each tensor the type that costs least KL within a size."""
