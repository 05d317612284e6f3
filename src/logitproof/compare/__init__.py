"""Differences, the limits they are held to, and what they show."""
