name: calibrate
# Prompt files whose lines pair up, or names in data/prompts/contrasts/.
positive: ???
negative: ???
out: ???
# null chooses the layer on held-out pairs, and the strength with it. With a layer, a strength of null is 1.
layer: null
strength: null
# Where activations are captured, and where the vector acts. Each defaults to the other, or else to the family's.
site: null
hook: null
# add or project
mode: add
# mean or pca
method: mean
# At a residual of several streams: one direction for each, instead of one for all.
per_stream: false
max_tokens: 2048
# The length of the openings that are generated before and after.
new_tokens: 32
html: null
device: cpu
