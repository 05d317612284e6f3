# A product with BF16 weights, whose activations are rounded to bfloat16.
# That errs by 1.7e-3 (one standard deviation); the limit is seven times that.
limit: 1.2e-2
block: 1
smallest_normal: 1.2e-38
noise_floor:
  llamacpp: 4.5e-3
smallest_fault: 2.0e-2
