name: verify
# null is the built-in probe set.
prompts: null
# The longest prompt. The built-in probes reach past each sliding window that fits within it.
max_tokens: 2048
# A file to write the HTML report to, besides logging it.
html: null
# Causes whose findings count as warnings. `inconclusive` lets that verdict exit with 0.
allow: []
# Whether a warning exits with 1.
strict: false
# Where the reference runs. The engine runs wherever its own settings say.
device: cpu
