# @package _global_
defaults:
  - override /model: synthetic
  - _self_
check:
  name: malformed_corpus
  out: data/fixtures/malformed
