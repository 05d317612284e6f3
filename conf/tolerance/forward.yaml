tap_limit: 1.0e-3
logprob_limit: 1.0e-3
max_tokens: 512
noise_floor: {}
smallest_fault: 0
