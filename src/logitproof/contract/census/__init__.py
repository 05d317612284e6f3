"""The census: a small model of each architecture that llama.cpp's converter and transformers share, verified."""
