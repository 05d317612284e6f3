"""Names the cause of an engine's wrong value."""
