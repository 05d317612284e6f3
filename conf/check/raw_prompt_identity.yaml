# @package _global_
defaults:
  - override /model: smollm2-135m-instruct
  - _self_
check:
  name: raw_prompt_identity
