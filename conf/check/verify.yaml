# `make conf` writes this file from the check's settings class.
name: verify
# Your own prompts, instead of the built-in ones: a .txt file with one on each line, or .jsonl or .json.
prompts: null
# The most tokens that a prompt may have.
max_tokens: 2048
# Turn findings of this cause into warnings; 'inconclusive' exits 0 on that verdict.
allow: []
# Exit 1 on a warning too.
strict: false
# With 'transformers', a family that has built-in steps is judged like one that has none. One of auto, transformers.
reference: auto
# Judge the settings, tokenizer, stop tokens and chat template, and download no weights. The verdict is never a pass.
headers_only: false
# Where logitproof's own arithmetic runs: cpu, cuda or cuda:N.
device: cpu
# Also write the HTML report here.
html: null
