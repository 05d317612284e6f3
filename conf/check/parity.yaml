name: parity
prompts: null
