# @package _global_
defaults:
  - override /model: synthetic
  - _self_
check:
  name: census
  # transformers' class names, such as BambaForCausalLM; null or [all] is every one that the converter shares.
  architectures: null
  out: data/fixtures/census
  table: results/census.md
