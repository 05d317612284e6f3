"""What an engine is held to: our own steps, or transformers on the checkpoint."""
