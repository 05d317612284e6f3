F32: {block_limit: 0, row_limit: 0, gain_limit: 0, underflow: 0, noise_floor: {}, smallest_fault: 0}
Q8_0: {block_limit: 0.005, row_limit: 0.03, gain_limit: 0.001, underflow: 4.0e-6, noise_floor: {}, smallest_fault: 0}
