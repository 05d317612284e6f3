name: steer
vectors: ???
prompt: ???
# null is each vector's own.
alpha: null
# Whether the prompt bypasses the chat template.
raw: false
# Whether a vector of another model of the same shape is allowed.
any_model: false
new_tokens: 64
