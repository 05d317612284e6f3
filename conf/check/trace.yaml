# `make conf` writes this file from the check's settings class.
name: trace
# The .safetensors or .npz file to write.
out: ???
# Your own prompts, instead of the built-in ones: a .txt file with one on each line, or .jsonl or .json.
prompts: null
# Which prompt to trace, counting from 0.
index: 0
# Keep only these tensors, as in blk.0.q, resid_post or 'blk.3.*'.
taps: ['*']
# The most tokens that a prompt may have.
max_tokens: 2048
