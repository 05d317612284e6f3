# `make conf` writes this file from the check's settings class.
name: steer
# A GLP file or control vector.
vectors: ???
# What to ask, through the chat template if there is one.
prompt: ???
# The factor on the vector, instead of the one in its file.
alpha: null
# Continue the text, without the chat template.
raw: false
# Allow a vector of another model of this shape.
any_model: false
# The most tokens to generate.
new_tokens: 64
