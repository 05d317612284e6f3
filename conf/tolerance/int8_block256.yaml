# A product whose activations are rounded to 8 bits in blocks of 256, as for the K-quants and most I-quants.
# That errs by 1 / (127 * sqrt(12)) of a block's largest value (one standard deviation); the limit is seven times that.
limit: 1.6e-2
block: 256
smallest_normal: 1.2e-38
noise_floor:
  llamacpp: 2.8e-3
smallest_fault: 0.5
emulation:
  scale_type: float32
  limit: 1.0e-5
  noise_floor: 1.1e-6
  smallest_fault: 2.0e-5
