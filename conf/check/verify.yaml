name: verify
# null is the built-in probe set.
prompts: null
# Attention taps take memory in the square of this.
max_tokens: 2048
