"""llama.cpp, kept in a process of its own because it aborts on bad input."""
