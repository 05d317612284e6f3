# As int8_block32, for Q4_1 and Q5_1, whose kernels also round each block's sum to float16.
# That errs by 1 / (127 * sqrt(12)) of a block's largest value (one standard deviation); the limit is seven times that.
limit: 1.6e-2
block: 32
# Below this, the block's float16 scale loses more than the 8 bits do.
smallest_normal: 1.0e-3
noise_floor:
  llamacpp: 5.4e-3
smallest_fault: 0.5
emulation:
  scale_type: float16
  limit: 1.0e-2
  noise_floor: 0
  smallest_fault: 2.0e-2
