# @package _global_
defaults:
  - override /model: synthetic
  - _self_
check:
  name: synthetic_layer_taps
