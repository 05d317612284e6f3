name: trace
out: ???
prompts: null
index: 0
taps: ["*"]
max_tokens: 2048
