name: llamacpp
# A build or an installation of llama.cpp. null is the pinned one, of the `llamacpp` extra.
folder: null
# The KV cache of the main runs: f32, f16, bf16, q8_0, q5_1, q5_0, q4_1, q4_0 or iq4_nl. A short run always uses f16.
cache_type: f32
# A quantized cache turns it on.
flash_attention: false
# Whether one short run also moves the cached keys to other positions.
context_shift: false
