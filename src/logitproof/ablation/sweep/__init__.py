"""The PyTorch engine for ablation. It goes through the weights once, and takes every branch along."""
