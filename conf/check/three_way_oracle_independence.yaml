# @package _global_
defaults:
  - override /model: synthetic
  - _self_
check:
  name: three_way_oracle_independence
