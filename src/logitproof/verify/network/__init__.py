"""Opens a model of any family as a network of transformers, on the weights of its own files."""
