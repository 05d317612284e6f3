"""The engine leg: what an engine computed against what the reference computes from the same inputs."""
