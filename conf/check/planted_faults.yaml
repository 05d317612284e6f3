# @package _global_
defaults:
  - override /model: synthetic
  - _self_
check:
  name: planted_faults
  # Decides each family's sizes and weights, and each fault's block, value and weight type.
  seed: 0
  # transformers' model types; null or [all] is every native one.
  families: null
