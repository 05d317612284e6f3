limit: 1.0e-5
block: 1
smallest_normal: 1.2e-38
noise_floor: {}
smallest_fault: 0
rope_doubles_at: 32
