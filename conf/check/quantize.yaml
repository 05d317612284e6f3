# `make conf` writes this file from the check's settings class.
name: quantize
# The GGUF to write.
out: ???
# The file's largest size, as in 4.2G.
size: null
# Match the size of a preset, such as Q4_K_M.
like: null
# A long text like those that the model will see.
text: null
# The most chunks of 512 tokens to fit on.
chunks: 32
# Use this importance matrix of llama.cpp's.
imatrix: null
# Save the importance matrix that is made.
save_imatrix: null
# Write llama-quantize's --tensor-type-file.
recipe: null
# Where logitproof's own arithmetic runs: cpu, cuda or cuda:N.
device: cpu
# The most memory to use, as in 2G; by default, half of what is free. With a GPU, this is the card's memory, and by
# default most of it.
memory: null
# Also write the HTML report here.
html: null
