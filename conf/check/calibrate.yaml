# `make conf` writes this file from the check's settings class.
name: calibrate
# Prompts that show the wanted trait, or a built-in set: french, capitals.
positive: ???
# The same prompts without it, line by line, or the built-in english.
negative: ???
# The vector to write.
out: ???
# The block at which to steer. By default, the best is searched for.
layer: null
# The vector's length, in multiples of the two sets' mean difference; with a layer, 1 by default.
strength: null
# The tensor at which the sets are compared; by default, the hook.
site: null
# The tensor that is steered: resid_post, ffn_out or attn_out.
hook: null
# Add the direction, or project it out. One of add, project.
mode: add
# How to derive the direction. One of mean, pca.
method: mean
# Derive one direction for each residual stream.
per_stream: false
# The most tokens that a prompt may have.
max_tokens: 2048
# The most tokens to generate.
new_tokens: 32
# Where logitproof's own arithmetic runs: cpu, cuda or cuda:N.
device: cpu
# Also write the HTML report here.
html: null
