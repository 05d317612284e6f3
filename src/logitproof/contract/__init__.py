"""The acceptance contract: evidence that the oracle is right, and that it can fail."""
