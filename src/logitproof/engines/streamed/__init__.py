"""Runs PyTorch's operators on a device, with only one sublayer's weights in memory at a time."""
