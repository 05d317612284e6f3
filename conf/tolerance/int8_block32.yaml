# A product whose activations are rounded to 8 bits in blocks of 32, as for Q8_0, Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL.
# That errs by 1 / (127 * sqrt(12)) of a block's largest value (one standard deviation); the limit is seven times that.
limit: 1.6e-2
block: 32
# Below this, the block's float16 scale loses more than the 8 bits do.
smallest_normal: 1.0e-3
noise_floor:
  llamacpp: 5.4e-3
smallest_fault: 0.2
emulation:
  scale_type: float16
  limit: 1.0e-5
  noise_floor: 1.5e-6
  smallest_fault: 2.0e-5
