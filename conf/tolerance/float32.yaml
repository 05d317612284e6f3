# One step in float32 or better. The other step profiles have the same fields, and benchmarks/step_noise.py measures them.
# `limit` is the largest error of a row, and `block` is how many inputs share a rounding step.
# Below the magnitude `smallest_normal`, that step stops shrinking. `noise_floor` is the worst honest row measured,
# and `smallest_fault` is the relative change of a step's result that was caught at every step.
# Summing n terms in vector lanes errs by about 6e-8 * sqrt(n / 16), which is 3e-6 at n = 32,768.
limit: 1.0e-5
block: 1
smallest_normal: 1.2e-38
# An angle computed in float32 errs in proportion to the position, so RoPE's limit is times 1 + position / this.
rope_doubles_at: 32
noise_floor:
  numpy_against_float64: 1.1e-6
  torch: 8.9e-7
  transformers: 1.1e-6
  llamacpp: 1.1e-6
smallest_fault: 2.0e-5
