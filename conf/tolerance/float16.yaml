# A product whose inputs are rounded to float16: F16 weights, or a float16 KV cache.
# Rounding both operands errs by 2.9e-4 (one standard deviation); the limit is seven times that.
limit: 2.0e-3
block: 1
smallest_normal: 6.1e-5
noise_floor:
  llamacpp: 7.9e-4
smallest_fault: 5.0e-3
