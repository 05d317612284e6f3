limit: 6.0e-3
block: 256
smallest_normal: 1.2e-38
noise_floor: {}
smallest_fault: 0
