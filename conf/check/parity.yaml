# `make conf` writes this file from the check's settings class.
name: parity
# Your own prompts, instead of the built-in ones: a .txt file with one on each line, or .jsonl or .json.
prompts: null
