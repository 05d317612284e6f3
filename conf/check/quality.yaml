# The model is the source that the files are measured against.
name: quality
# GGUF files, or folders of them.
files: ???
# null is the built-in text.
text: null
# The tokens in each chunk. null is 512, or the model's context if that is shorter.
context: null
# null runs all of the text.
chunks: null
# With a limit, the check fails if a file's mean KL is above it.
max_kl: null
# Runs the files in float32 instead of llama.cpp, whose kernels also round the activations.
weights_only: false
# A file to write the table to. The plot goes beside it, as NAME-kl.png.
markdown: null
html: null
# Where a source of a native family runs, and with weights_only the files too.
device: cpu
