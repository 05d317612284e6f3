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
  # `transformers` plants faults in files alone, and verifies them as if no family had built-in steps.
  reference: null
  # With that reference, the number of faults to draw for each family; null plants them all.
  sample: null
