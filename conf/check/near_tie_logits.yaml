# @package _global_
defaults:
  - override /model: synthetic
  - _self_
check:
  name: near_tie_logits
