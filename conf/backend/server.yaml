# A running server: llama-server, Ollama, vLLM, SGLang, mlx-lm, or another with OpenAI's completions API.
name: server
url: ???
# How many log-probabilities are asked for at a position, if the server gives that many.
top: 100
# How many positions of a prompt are asked about, each in one request: the first ones, and as many spread over the rest.
positions: 64
# Seconds to wait for one answer, and for the server to load its model.
timeout: 600
# The name of the model, where the server has several.
model: null
# The type of its KV cache, which a server does not tell. null holds it to that server's default.
cache_type: null
# Whether http_proxy also carries a request that holds the API key in clear text, or that goes to this machine.
always_proxy: false
