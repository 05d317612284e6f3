"""Each kind of layer, written as steps."""
