# How far a stored weight may lie from its source, by type. docs/tolerances.md explains the measures.
#
# Float types are held to half a rounding step in every element, which needs no measurement.
F32:
  {block_limit: 0, row_limit: 0, gain_limit: 0, underflow: 0,
   noise_floor: {block: 0}, smallest_fault: 1.2e-7}
F64:
  {block_limit: 0, row_limit: 0, gain_limit: 0, underflow: 0,
   noise_floor: {block: 0}, smallest_fault: 1.2e-7}
F16:
  {block_limit: 4.9e-4, row_limit: 4.9e-4, gain_limit: 4.9e-4, underflow: 3.0e-8,
   noise_floor: {block: 4.9e-4}, smallest_fault: 0.002}
BF16:
  {block_limit: 3.91e-3, row_limit: 3.91e-3, gain_limit: 3.91e-3, underflow: 1.2e-38,
   noise_floor: {block: 3.9e-3}, smallest_fault: 0.016}

# The rest is the output of benchmarks/weight_rounding.py. A smallest_fault of null means that
# a zeroed row can hide in the type's honest error, so the file leg is inconclusive at best.
Q8_0:
  {block_limit: 0.0046, row_limit: 0.023, gain_limit: 0.00098, underflow: 3.9e-06,
   noise_floor: {block: 0.0031, row: 0.015, gain: 0.0e+00}, smallest_fault: 0.02}
Q8_0+importance:
  {block_limit: 0.0046, row_limit: 0.023, gain_limit: 0.00098, underflow: 3.9e-06,
   noise_floor: {block: 0.0031, row: 0.015, gain: 0.0e+00}, smallest_fault: 0.02}
Q5_1:
  {block_limit: 0.036, row_limit: 0.12, gain_limit: 0.0011, underflow: 1.1e-06,
   noise_floor: {block: 0.024, row: 0.081, gain: 8.0e-05}, smallest_fault: 0.2}
Q5_1+importance:
  {block_limit: 0.11, row_limit: 0.14, gain_limit: 0.0027, underflow: 1.1e-06,
   noise_floor: {block: 0.075, row: 0.094, gain: 1.1e-03}, smallest_fault: 0.3}
Q5_0:
  {block_limit: 0.039, row_limit: 0.18, gain_limit: 0.0036, underflow: 4.4e-07,
   noise_floor: {block: 0.026, row: 0.12, gain: 1.7e-03}, smallest_fault: 0.2}
Q5_0+importance:
  {block_limit: 0.35, row_limit: 0.3, gain_limit: 0.0098, underflow: 4.6e-07,
   noise_floor: {block: 0.23, row: 0.2, gain: 5.9e-03}, smallest_fault: 0.5}
Q4_1:
  {block_limit: 0.073, row_limit: 0.29, gain_limit: 0.0026, underflow: 5.9e-07,
   noise_floor: {block: 0.048, row: 0.19, gain: 1.1e-03}, smallest_fault: 0.3}
Q4_1+importance:
  {block_limit: 0.27, row_limit: 0.29, gain_limit: 0.012, underflow: 5.6e-07,
   noise_floor: {block: 0.18, row: 0.19, gain: 7.4e-03}, smallest_fault: 0.5}
Q4_0:
  {block_limit: 0.085, row_limit: 0.33, gain_limit: 0.013, underflow: 1.7e-07,
   noise_floor: {block: 0.057, row: 0.22, gain: 8.2e-03}, smallest_fault: 0.3}
Q4_0+importance:
  {block_limit: 0.42, row_limit: 0.64, gain_limit: 0.039, underflow: 1.9e-07,
   noise_floor: {block: 0.28, row: 0.43, gain: 2.6e-02}, smallest_fault: 1.4}
IQ4_NL:
  {block_limit: 0.076, row_limit: 0.26, gain_limit: 0.0047, underflow: 3.4e-06,
   noise_floor: {block: 0.051, row: 0.18, gain: 2.5e-03}, smallest_fault: 0.3}
IQ4_NL+importance:
  {block_limit: 0.58, row_limit: 0.61, gain_limit: 0.031, underflow: 3.3e-06,
   noise_floor: {block: 0.39, row: 0.41, gain: 2.0e-02}, smallest_fault: 1.0}
MXFP4:
  {block_limit: 0.17, row_limit: 0.4, gain_limit: 0.061, underflow: 0.0e+00,
   noise_floor: {block: 0.11, row: 0.27, gain: 4.0e-02}, smallest_fault: 0.7}
MXFP4+importance:
  {block_limit: 0.17, row_limit: 0.4, gain_limit: 0.061, underflow: 0.0e+00,
   noise_floor: {block: 0.11, row: 0.27, gain: 4.0e-02}, smallest_fault: 0.7}
NVFP4:
  {block_limit: 0.083, row_limit: 0.16, gain_limit: 0.00098, underflow: 4.9e-03,
   noise_floor: {block: 0.055, row: 0.1, gain: 0.0e+00}, smallest_fault: 0.7}
NVFP4+importance:
  {block_limit: 0.083, row_limit: 0.16, gain_limit: 0.00098, underflow: 4.9e-03,
   noise_floor: {block: 0.055, row: 0.1, gain: 0.0e+00}, smallest_fault: 0.7}
Q6_K:
  {block_limit: 0.011, row_limit: 0.061, gain_limit: 0.00098, underflow: 8.1e-05,
   noise_floor: {block: 0.0074, row: 0.041, gain: 0.0e+00}, smallest_fault: 0.1}
Q6_K+importance:
  {block_limit: 0.063, row_limit: 0.28, gain_limit: 0.006, underflow: 8.1e-05,
   noise_floor: {block: 0.042, row: 0.19, gain: 3.4e-03}, smallest_fault: 0.3}
Q5_K:
  {block_limit: 0.024, row_limit: 0.1, gain_limit: 0.0013, underflow: 5.0e-05,
   noise_floor: {block: 0.016, row: 0.068, gain: 2.1e-04}, smallest_fault: 0.2}
Q5_K+importance:
  {block_limit: 0.04, row_limit: 0.16, gain_limit: 0.0054, underflow: 5.0e-05,
   noise_floor: {block: 0.026, row: 0.11, gain: 3.0e-03}, smallest_fault: 0.2}
Q4_K:
  {block_limit: 0.049, row_limit: 0.21, gain_limit: 0.0039, underflow: 2.7e-05,
   noise_floor: {block: 0.033, row: 0.14, gain: 2.0e-03}, smallest_fault: 0.3}
Q4_K+importance:
  {block_limit: 0.078, row_limit: 0.25, gain_limit: 0.016, underflow: 2.5e-05,
   noise_floor: {block: 0.052, row: 0.17, gain: 9.9e-03}, smallest_fault: 0.5}
Q3_K:
  {block_limit: 0.12, row_limit: 0.36, gain_limit: 0.02, underflow: 2.2e-06,
   noise_floor: {block: 0.082, row: 0.24, gain: 1.3e-02}, smallest_fault: 0.5}
Q3_K+importance:
  {block_limit: 0.15, row_limit: 0.45, gain_limit: 0.073, underflow: 2.2e-06,
   noise_floor: {block: 0.098, row: 0.3, gain: 4.8e-02}, smallest_fault: 0.7}
Q2_K:
  {block_limit: 0.24, row_limit: 0.99, gain_limit: 0.024, underflow: 1.3e-06,
   noise_floor: {block: 0.16, row: 0.66, gain: 1.6e-02}, smallest_fault: 1.4}
Q2_K+importance:
  {block_limit: 0.24, row_limit: 0.95, gain_limit: 0.15, underflow: 1.3e-06,
   noise_floor: {block: 0.16, row: 0.64, gain: 9.8e-02}, smallest_fault: 1.4}
IQ4_XS:
  {block_limit: 0.056, row_limit: 0.22, gain_limit: 0.0039, underflow: 7.8e-05,
   noise_floor: {block: 0.037, row: 0.15, gain: 2.0e-03}, smallest_fault: 0.3}
IQ4_XS+importance:
  {block_limit: 0.18, row_limit: 0.39, gain_limit: 0.021, underflow: 7.8e-05,
   noise_floor: {block: 0.12, row: 0.26, gain: 1.3e-02}, smallest_fault: 0.5}
IQ3_S:
  {block_limit: 0.14, row_limit: 0.7, gain_limit: 0.067, underflow: 8.5e-06,
   noise_floor: {block: 0.094, row: 0.46, gain: 4.4e-02}, smallest_fault: 0.7}
IQ3_S+importance:
  {block_limit: 0.18, row_limit: 0.73, gain_limit: 0.027, underflow: 8.4e-06,
   noise_floor: {block: 0.12, row: 0.49, gain: 1.7e-02}, smallest_fault: 1.0}
IQ3_XXS:
  {block_limit: 0.2, row_limit: 0.9, gain_limit: 0.073, underflow: 7.3e-06,
   noise_floor: {block: 0.13, row: 0.6, gain: 4.8e-02}, smallest_fault: 1.0}
IQ3_XXS+importance:
  {block_limit: 0.25, row_limit: 0.88, gain_limit: 0.034, underflow: 6.9e-06,
   noise_floor: {block: 0.17, row: 0.59, gain: 2.2e-02}, smallest_fault: 1.4}
IQ2_S:
  {block_limit: 0.24, row_limit: 1.1, gain_limit: 0.13, underflow: 2.1e-06,
   noise_floor: {block: 0.16, row: 0.77, gain: 8.8e-02}, smallest_fault: 1.4}
IQ2_S+importance:
  {block_limit: 0.29, row_limit: 1.1, gain_limit: 0.16, underflow: 1.7e-06,
   noise_floor: {block: 0.19, row: 0.74, gain: 1.1e-01}, smallest_fault: 1.4}
IQ2_XS+importance:
  {block_limit: 0.39, row_limit: 1.1, gain_limit: 0.074, underflow: 1.4e-06,
   noise_floor: {block: 0.26, row: 0.73, gain: 4.8e-02}, smallest_fault: 1.4}
IQ2_XXS+importance:
  {block_limit: 0.44, row_limit: 1.5, gain_limit: 0.18, underflow: 2.9e-06,
   noise_floor: {block: 0.29, row: 0.99, gain: 1.2e-01}, smallest_fault: null}
IQ1_M:
  {block_limit: 0.51, row_limit: 1.2, gain_limit: 0.16, underflow: 2.8e-07,
   noise_floor: {block: 0.34, row: 0.82, gain: 1.1e-01}, smallest_fault: 1.4}
IQ1_M+importance:
  {block_limit: 0.49, row_limit: 1.2, gain_limit: 0.16, underflow: 1.6e-07,
   noise_floor: {block: 0.32, row: 0.79, gain: 1.1e-01}, smallest_fault: 1.4}
IQ1_S+importance:
  {block_limit: 0.5, row_limit: 1.4, gain_limit: 0.16, underflow: 2.4e-07,
   noise_floor: {block: 0.33, row: 0.96, gain: 1.1e-01}, smallest_fault: null}
TQ2_0:
  {block_limit: 0.47, row_limit: 1.4, gain_limit: 0.72, underflow: 1.0e-08,
   noise_floor: {block: 0.31, row: 0.94, gain: 4.8e-01}, smallest_fault: null}
TQ2_0+importance:
  {block_limit: 0.47, row_limit: 1.4, gain_limit: 0.72, underflow: 1.0e-08,
   noise_floor: {block: 0.31, row: 0.94, gain: 4.8e-01}, smallest_fault: null}
TQ1_0:
  {block_limit: 0.48, row_limit: 1.4, gain_limit: 0.72, underflow: 1.1e-08,
   noise_floor: {block: 0.32, row: 0.95, gain: 4.8e-01}, smallest_fault: null}
TQ1_0+importance:
  {block_limit: 0.48, row_limit: 1.4, gain_limit: 0.72, underflow: 1.1e-08,
   noise_floor: {block: 0.32, row: 0.95, gain: 4.8e-01}, smallest_fault: null}
