# Several steps between two taps. Errors are counted in multiples of the rounding noise that is expected there,
# which is found by running those steps again with random errors of the engine's precision.
# benchmarks/span_noise.py measures the floors, and the change of a block's output that was caught in every block.
# One row's noise is estimated from few draws and can lie along one direction, so its limit is wide.
row_limit: 10
typical_limit: 3
# A tap's gain must be beyond both of these to fail. One constant that is rounded to bfloat16 can cause 0.0039.
gain_limit: 6.0e-3
gain_sigmas: 5
draws: 2
draws_before_failing: 8
noise_floor: {row: 3.3, typical: 1.1, gain: 3.5e-3}
smallest_fault: {float32: 1.0e-5, float16: 5.0e-3, bfloat16: 1.0e-2, ggml_q4_k_m: 1.0e-2}
