limit: 6.0e-3
block: 32
smallest_normal: 1.0e-3
noise_floor: {}
smallest_fault: 0
