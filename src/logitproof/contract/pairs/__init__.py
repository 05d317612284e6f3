"""Small random checkpoints, each with its conversion by llama.cpp's own converter."""
