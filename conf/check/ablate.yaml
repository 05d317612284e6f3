# `make conf` writes this file from the check's settings class.
name: ablate
# What to take out, with commas between: layer, attn, head, conv, ffn, expert, shared, neuron, or a name such as
# blk.3.head.2 or blk.3.attn+blk.5.ffn.
components: [layer, attn, ffn]
# Find the K largest quickly: estimate all, and measure only the likeliest.
top: null
# Remove the least important component N times, measuring again after each.
greedy: null
# Your own prompts, instead of the built-in ones: a .txt file with one on each line, or .jsonl or .json.
prompts: null
# Replace a component's output by zero, by its mean, or by its value on the counterfactual. One of zero, mean, patch.
ablation: zero
# Which predictions count; by default, last if the prompts have answers, or else all. One of all, last.
positions: null
# Where logitproof's own arithmetic runs: cpu, cuda or cuda:N.
device: cpu
# Allow TF32 products on a GPU: faster, and not exact.
tf32: false
# The most memory to use, as in 2G; by default, half of what is free. With a GPU, this is the card's memory, and by
# default most of it.
memory: null
# The most tokens that a prompt may have.
max_tokens: 32768
# Also write the HTML report here.
html: null
