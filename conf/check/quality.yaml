# `make conf` writes this file from the check's settings class.
name: quality
# The GGUF files to measure, or folders of them.
files: ???
# A long text to use instead of the built-in one.
text: null
# The tokens in each chunk; by default 512, if the model takes so many.
context: null
# Run only this many chunks of the text.
chunks: null
# Write the table here, and a plot beside it as NAME-kl.png.
markdown: null
# Exit 1 if a file's mean KL is above this.
max_kl: null
# Run the files in float32, as BLAS builds of llama.cpp do. Its own kernels also round the activations.
weights_only: false
# Where logitproof's own arithmetic runs: cpu, cuda or cuda:N.
device: cpu
# Also write the HTML report here.
html: null
