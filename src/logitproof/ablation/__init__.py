"""Ablation sweeps over one model or a fleet."""
