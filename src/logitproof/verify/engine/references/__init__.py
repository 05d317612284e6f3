"""An engine is held to one of these references: our own steps, or transformers on the checkpoint."""
