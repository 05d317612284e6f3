name: quantize
out: ???
# Give one of these: a size such as 4.2G, or a preset such as Q4_K_M whose size to match.
size: null
like: null
# null fits on one built-in text, and measures on another.
text: null
# The most chunks of 512 tokens to fit on.
chunks: 32
# An importance matrix of llama.cpp's to use. null makes one.
imatrix: null
save_imatrix: null
# A file to write the types to, for llama-quantize's --tensor-type-file.
recipe: null
device: cpu
# For the whole process on a CPU, and for the card on a GPU. null is half of the free memory, or most of the card's.
memory: null
html: null
