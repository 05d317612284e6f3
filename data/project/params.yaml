# What `dvc repro` runs. Each name is a profile in conf/model/, or one that logitproof ships.
# Checkpoints, which are converted to each type and verified.
models: $models
# Those among them that are downloaded from a pin.
fetched: $fetched
# GGUF files, which are verified as they are.
files: $files
# The checkpoints and GGUF files that are your own. The `links` of each one's profile say where it is.
linked: $linked
types: [q8_0]
engine: $engine
# The checkpoints whose files get a table for the model card, in results/cards/. This needs llama.cpp.
measured: $measured
# For each of those, `quantize` makes a file of each of these presets' size, as in [q4_k_m, iq3_xs].
like: []
# The most chunks of 512 tokens for `quantize` and `quality`.
chunks: 32
# Parity needs f32 among the types.
parity_backends: []
swept: $swept
components: layer
# zero or mean
ablation: zero
# Your own prompts with answers, each in tasks/NAME.jsonl. Every swept model is swept on each of them too.
tasks: []
task_components: head
# zero, mean, or patch, which needs a counterfactual for each prompt.
task_ablation: patch
