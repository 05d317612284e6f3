# How far a stored weight may lie from its source, by type. benchmarks/weight_rounding.py measures the figures.
#
# `block_limit` bounds each block's RMS error over its largest weight, which catches one damaged block in a long row.
# `row_limit` bounds each row's error over its length, which catches wrong rows in types too coarse for that.
# `typical_limit` bounds the median row's mean block error, which catches a change that each row alone could excuse.
# `gain_limit` bounds the tensor's fitted scale. `underflow` allows for blocks so small that their scale loses precision.
# `smallest_fault` is the change, as a share of a row's length, that was caught in every row.
#
# Float types are held to half a rounding step in every element, which needs no measurement.
# A matrix of a float32 source may also differ by the last bit of each row's largest weight, as two merges of a LoRA do.
F32:
  {block_limit: 0, row_limit: 0, typical_limit: 0, gain_limit: 0, underflow: 0,
   noise_floor: {block: 0}, smallest_fault: 1.2e-7}
F64:
  {block_limit: 0, row_limit: 0, typical_limit: 0, gain_limit: 0, underflow: 0,
   noise_floor: {block: 0}, smallest_fault: 1.2e-7}
F16:
  {block_limit: 4.9e-4, row_limit: 4.9e-4, typical_limit: 4.9e-4, gain_limit: 4.9e-4, underflow: 3.0e-8,
   noise_floor: {block: 4.9e-4}, smallest_fault: 0.002}
BF16:
  {block_limit: 3.91e-3, row_limit: 3.91e-3, typical_limit: 3.91e-3, gain_limit: 3.91e-3, underflow: 1.2e-38,
   noise_floor: {block: 3.9e-3}, smallest_fault: 0.016}

# The rest is the output of benchmarks.weight_rounding. A smallest_fault of null means that
# a zeroed row can hide in the type's honest error, so the file leg is inconclusive at best.
Q8_0:
  {block_limit: 0.0048, row_limit: 0.022, typical_limit: 0.0034, gain_limit: 0.00098, underflow: 4.0e-06,
   noise_floor: {block: 0.0032, row: 0.015, typical: 0.0022, gain: 0.0e+00}, smallest_fault: 0.02}
Q5_1:
  {block_limit: 0.035, row_limit: 0.12, typical_limit: 0.026, gain_limit: 0.001, underflow: 1.1e-06,
   noise_floor: {block: 0.023, row: 0.082, typical: 0.017, gain: 2.4e-05}, smallest_fault: 0.2}
Q5_1+importance:
  {block_limit: 0.28, row_limit: 0.8, typical_limit: 0.026, gain_limit: 0.0034, underflow: 1.1e-06,
   noise_floor: {block: 0.18, row: 0.53, typical: 0.018, gain: 1.6e-03}, smallest_fault: 1.0}
Q5_0:
  {block_limit: 0.041, row_limit: 0.18, typical_limit: 0.028, gain_limit: 0.0036, underflow: 4.2e-07,
   noise_floor: {block: 0.027, row: 0.12, typical: 0.018, gain: 1.7e-03}, smallest_fault: 0.2}
Q5_0+importance:
  {block_limit: 0.45, row_limit: 0.71, typical_limit: 0.032, gain_limit: 0.018, underflow: 4.2e-07,
   noise_floor: {block: 0.3, row: 0.47, typical: 0.021, gain: 1.2e-02}, smallest_fault: 1.4}
Q4_1:
  {block_limit: 0.073, row_limit: 0.28, typical_limit: 0.054, gain_limit: 0.0028, underflow: 5.6e-07,
   noise_floor: {block: 0.049, row: 0.19, typical: 0.036, gain: 1.2e-03}, smallest_fault: 0.3}
Q4_1+importance:
  {block_limit: 0.46, row_limit: 0.46, typical_limit: 0.054, gain_limit: 0.012, underflow: 5.6e-07,
   noise_floor: {block: 0.31, row: 0.31, typical: 0.036, gain: 7.0e-03}, smallest_fault: 0.7}
Q4_0:
  {block_limit: 0.086, row_limit: 0.34, typical_limit: 0.058, gain_limit: 0.013, underflow: 2.1e-07,
   noise_floor: {block: 0.057, row: 0.23, typical: 0.038, gain: 8.1e-03}, smallest_fault: 0.5}
Q4_0+importance:
  {block_limit: 0.42, row_limit: 0.76, typical_limit: 0.063, gain_limit: 0.035, underflow: 2.1e-07,
   noise_floor: {block: 0.28, row: 0.5, typical: 0.042, gain: 2.3e-02}, smallest_fault: 1.4}
IQ4_NL:
  {block_limit: 0.077, row_limit: 0.25, typical_limit: 0.057, gain_limit: 0.0043, underflow: 3.8e-06,
   noise_floor: {block: 0.052, row: 0.17, typical: 0.038, gain: 2.2e-03}, smallest_fault: 0.3}
IQ4_NL+importance:
  {block_limit: 0.72, row_limit: 0.95, typical_limit: 0.06, gain_limit: 0.04, underflow: 3.8e-06,
   noise_floor: {block: 0.48, row: 0.78, typical: 0.04, gain: 2.6e-02}, smallest_fault: 1.4}
MXFP4:
  {block_limit: 0.17, row_limit: 0.4, typical_limit: 0.11, gain_limit: 0.066, underflow: 0.0e+00,
   noise_floor: {block: 0.11, row: 0.26, typical: 0.07, gain: 4.3e-02}, smallest_fault: 0.7}
NVFP4:
  {block_limit: 0.11, row_limit: 0.15, typical_limit: 0.045, gain_limit: 0.00098, underflow: 4.5e-03,
   noise_floor: {block: 0.073, row: 0.1, typical: 0.03, gain: 0.0e+00}, smallest_fault: 0.7}
Q6_K:
  {block_limit: 0.011, row_limit: 0.061, typical_limit: 0.0088, gain_limit: 0.00098, underflow: 8.4e-05,
   noise_floor: {block: 0.0076, row: 0.04, typical: 0.0059, gain: 0.0e+00}, smallest_fault: 0.1}
Q6_K+importance:
  {block_limit: 0.068, row_limit: 0.58, typical_limit: 0.011, gain_limit: 0.0052, underflow: 8.4e-05,
   noise_floor: {block: 0.045, row: 0.39, typical: 0.0072, gain: 2.8e-03}, smallest_fault: 0.5}
Q5_K:
  {block_limit: 0.024, row_limit: 0.1, typical_limit: 0.02, gain_limit: 0.0016, underflow: 5.2e-05,
   noise_floor: {block: 0.016, row: 0.069, typical: 0.013, gain: 4.4e-04}, smallest_fault: 0.2}
Q5_K+importance:
  {block_limit: 0.05, row_limit: 0.28, typical_limit: 0.021, gain_limit: 0.0067, underflow: 5.2e-05,
   noise_floor: {block: 0.033, row: 0.19, typical: 0.014, gain: 3.8e-03}, smallest_fault: 0.3}
Q4_K:
  {block_limit: 0.05, row_limit: 0.2, typical_limit: 0.045, gain_limit: 0.0044, underflow: 2.6e-05,
   noise_floor: {block: 0.033, row: 0.13, typical: 0.03, gain: 2.3e-03}, smallest_fault: 0.3}
Q4_K+importance:
  {block_limit: 0.084, row_limit: 0.31, typical_limit: 0.049, gain_limit: 0.017, underflow: 2.6e-05,
   noise_floor: {block: 0.056, row: 0.2, typical: 0.032, gain: 1.1e-02}, smallest_fault: 0.5}
Q3_K:
  {block_limit: 0.12, row_limit: 0.37, typical_limit: 0.11, gain_limit: 0.02, underflow: 2.0e-06,
   noise_floor: {block: 0.082, row: 0.24, typical: 0.073, gain: 1.3e-02}, smallest_fault: 0.5}
Q3_K+importance:
  {block_limit: 0.13, row_limit: 0.52, typical_limit: 0.11, gain_limit: 0.078, underflow: 2.0e-06,
   noise_floor: {block: 0.086, row: 0.35, typical: 0.075, gain: 5.1e-02}, smallest_fault: 0.7}
Q2_K:
  {block_limit: 0.23, row_limit: 0.86, typical_limit: 0.2, gain_limit: 0.026, underflow: 1.2e-06,
   noise_floor: {block: 0.15, row: 0.57, typical: 0.13, gain: 1.6e-02}, smallest_fault: 1.0}
Q2_K+importance:
  {block_limit: 0.25, row_limit: 0.95, typical_limit: 0.21, gain_limit: 0.16, underflow: 1.2e-06,
   noise_floor: {block: 0.17, row: 0.74, typical: 0.14, gain: 1.1e-01}, smallest_fault: 1.4}
IQ4_XS:
  {block_limit: 0.056, row_limit: 0.23, typical_limit: 0.051, gain_limit: 0.0045, underflow: 7.5e-05,
   noise_floor: {block: 0.038, row: 0.15, typical: 0.034, gain: 2.3e-03}, smallest_fault: 0.3}
IQ4_XS+importance:
  {block_limit: 0.23, row_limit: 0.94, typical_limit: 0.054, gain_limit: 0.042, underflow: 7.5e-05,
   noise_floor: {block: 0.15, row: 0.62, typical: 0.036, gain: 2.7e-02}, smallest_fault: 1.0}
IQ3_S:
  {block_limit: 0.14, row_limit: 0.67, typical_limit: 0.12, gain_limit: 0.067, underflow: 8.6e-06,
   noise_floor: {block: 0.097, row: 0.45, typical: 0.082, gain: 4.4e-02}, smallest_fault: 0.7}
IQ3_S+importance:
  {block_limit: 0.27, row_limit: 1.2, typical_limit: 0.12, gain_limit: 0.067, underflow: 8.6e-06,
   noise_floor: {block: 0.18, row: 0.81, typical: 0.082, gain: 4.4e-02}, smallest_fault: null}
IQ3_XXS:
  {block_limit: 0.2, row_limit: 0.86, typical_limit: 0.17, gain_limit: 0.071, underflow: 7.4e-06,
   noise_floor: {block: 0.13, row: 0.57, typical: 0.11, gain: 4.7e-02}, smallest_fault: 1.0}
IQ3_XXS+importance:
  {block_limit: 0.38, row_limit: 1.4, typical_limit: 0.18, gain_limit: 0.071, underflow: 7.4e-06,
   noise_floor: {block: 0.25, row: 0.92, typical: 0.12, gain: 4.7e-02}, smallest_fault: null}
IQ2_S:
  {block_limit: 0.24, row_limit: 0.95, typical_limit: 0.21, gain_limit: 0.13, underflow: 1.7e-06,
   noise_floor: {block: 0.16, row: 0.75, typical: 0.14, gain: 8.7e-02}, smallest_fault: 1.0}
IQ2_S+importance:
  {block_limit: 0.27, row_limit: 1.3, typical_limit: 0.22, gain_limit: 0.16, underflow: 1.7e-06,
   noise_floor: {block: 0.18, row: 0.89, typical: 0.15, gain: 1.0e-01}, smallest_fault: null}
IQ2_XS+importance:
  {block_limit: 0.36, row_limit: 1.3, typical_limit: 0.3, gain_limit: 0.11, underflow: 1.5e-06,
   noise_floor: {block: 0.24, row: 0.86, typical: 0.2, gain: 7.3e-02}, smallest_fault: null}
IQ2_XXS+importance:
  {block_limit: 0.39, row_limit: 1.4, typical_limit: 0.32, gain_limit: 0.16, underflow: 1.5e-06,
   noise_floor: {block: 0.26, row: 0.96, typical: 0.22, gain: 1.1e-01}, smallest_fault: null}
IQ1_M:
  {block_limit: 0.52, row_limit: 1.3, typical_limit: 0.45, gain_limit: 0.16, underflow: 1.7e-07,
   noise_floor: {block: 0.35, row: 0.84, typical: 0.3, gain: 1.1e-01}, smallest_fault: null}
IQ1_M+importance:
  {block_limit: 0.64, row_limit: 4.6, typical_limit: 0.45, gain_limit: 0.17, underflow: 1.7e-07,
   noise_floor: {block: 0.43, row: 3.1, typical: 0.3, gain: 1.1e-01}, smallest_fault: null}
IQ1_S+importance:
  {block_limit: 0.5, row_limit: 1.5, typical_limit: 0.42, gain_limit: 0.23, underflow: 2.0e-07,
   noise_floor: {block: 0.33, row: 0.98, typical: 0.28, gain: 1.5e-01}, smallest_fault: null}
TQ2_0:
  {block_limit: 0.47, row_limit: 1.4, typical_limit: 0.43, gain_limit: 0.74, underflow: 9.1e-09,
   noise_floor: {block: 0.31, row: 0.95, typical: 0.29, gain: 4.9e-01}, smallest_fault: null}
TQ1_0:
  {block_limit: 0.47, row_limit: 1.4, typical_limit: 0.43, gain_limit: 0.74, underflow: 1.1e-08,
   noise_floor: {block: 0.31, row: 0.94, typical: 0.29, gain: 4.9e-01}, smallest_fault: null}
Q2_0:
  {block_limit: 0.52, row_limit: 1.4, typical_limit: 0.43, gain_limit: 0.44, underflow: 6.1e-09,
   noise_floor: {block: 0.35, row: 0.91, typical: 0.29, gain: 2.9e-01}, smallest_fault: null}
Q1_0:
  {block_limit: 0.49, row_limit: 1.5, typical_limit: 0.43, gain_limit: 1.3, underflow: 9.8e-09,
   noise_floor: {block: 0.33, row: 0.98, typical: 0.29, gain: 8.4e-01}, smallest_fault: null}
