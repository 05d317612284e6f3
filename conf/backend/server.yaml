# A running llama-server.
name: server
url: ???
# How many log-probabilities are asked for at a position.
top: 100
# How many positions of a prompt are asked about, each in one request: the first ones, and as many spread over the rest.
positions: 64
# Seconds to wait for one answer.
timeout: 600
