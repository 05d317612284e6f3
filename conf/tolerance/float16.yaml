limit: 2.0e-3
block: 1
smallest_normal: 6.1e-5
noise_floor: {}
smallest_fault: 0
