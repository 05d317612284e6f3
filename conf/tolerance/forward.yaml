# Two whole float32 passes, in which error builds up from block to block.
tap_limit: 1.0e-3
logprob_limit: 1.0e-3
# llama.cpp's float32 angles alone use up the limit at some 768 tokens.
max_tokens: 512
noise_floor:
  numpy_against_float64_taps: 9.2e-5
  numpy_against_float64_logprobs: 2.3e-4
smallest_fault: 2.0e-3
