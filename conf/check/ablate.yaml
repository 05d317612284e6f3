name: ablate
# null is the built-in probes, each cut to 64 tokens.
prompts: null
max_tokens: 32768
# Kinds (layer, attn, head, conv, ffn, expert, shared, neuron) and names, such as blk.3.head.2 or blk.3.attn+blk.5.ffn.
components: [layer, attn, ffn]
# With a number, all are estimated, and only those likely to be among so many largest are measured.
top: null
# With a number, the least important component is removed so many times, and all are measured again after each.
greedy: null
# zero, mean, or patch, which puts in the value on each prompt's counterfactual.
ablation: zero
# all or last. null is last if the prompts have answers, and otherwise all.
positions: null
device: cpu
tf32: false
# For the whole process on a CPU, and for the card on a GPU. null is half of the free memory, or most of the card's.
memory: null
# A file to write the HTML report to, besides logging it.
html: null
