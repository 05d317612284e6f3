# A running llama-server.
name: server
url: ???
# How many log-probabilities are asked for at a position.
top: 100
# How many positions of a prompt are asked about, each in one request: the first ones, and as many spread over the rest.
positions: 64
# Seconds to wait for one answer.
timeout: 600
# The name of the model, where the server has several.
model: null
# The type of its KV cache, which a server does not tell. null takes the finest of f16, q8_0 and q4_0 that fits.
cache_type: null
