"""What a publisher does with a model: fetch it, convert it and inspect the file."""
