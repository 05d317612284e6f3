limit: 8.0e-3
block: 1
smallest_normal: 1.2e-38
noise_floor: {}
smallest_fault: 0
