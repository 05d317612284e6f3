name: verify
# null is the built-in probe set.
prompts: null
# Attention taps take memory in the square of this.
max_tokens: 2048
# A file to write the HTML report to, besides logging it.
html: null
# Causes whose findings count as warnings. `inconclusive` lets that verdict exit with 0.
allow: []
# Whether a warning exits with 1.
strict: false
