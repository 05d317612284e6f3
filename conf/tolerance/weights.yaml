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
Q5_1:
  {block_limit: 0.036, row_limit: 0.12, gain_limit: 0.00098, underflow: 1.3e-06,
   noise_floor: {block: 0.024, row: 0.083, gain: 5.1e-06}, smallest_fault: 0.2}
Q5_1+importance:
  {block_limit: 0.11, row_limit: 0.13, gain_limit: 0.0028, underflow: 1.3e-06,
   noise_floor: {block: 0.075, row: 0.089, gain: 1.2e-03}, smallest_fault: 0.3}
Q5_0:
  {block_limit: 0.039, row_limit: 0.18, gain_limit: 0.0036, underflow: 5.2e-07,
   noise_floor: {block: 0.026, row: 0.12, gain: 1.8e-03}, smallest_fault: 0.2}
Q5_0+importance:
  {block_limit: 0.35, row_limit: 0.36, gain_limit: 0.0093, underflow: 5.2e-07,
   noise_floor: {block: 0.23, row: 0.24, gain: 5.5e-03}, smallest_fault: 0.7}
Q4_1:
  {block_limit: 0.073, row_limit: 0.29, gain_limit: 0.0029, underflow: 5.6e-07,
   noise_floor: {block: 0.048, row: 0.2, gain: 1.3e-03}, smallest_fault: 0.3}
Q4_1+importance:
  {block_limit: 0.27, row_limit: 0.29, gain_limit: 0.011, underflow: 5.6e-07,
   noise_floor: {block: 0.18, row: 0.2, gain: 6.8e-03}, smallest_fault: 0.5}
Q4_0:
  {block_limit: 0.084, row_limit: 0.33, gain_limit: 0.013, underflow: 2.2e-07,
   noise_floor: {block: 0.056, row: 0.22, gain: 8.3e-03}, smallest_fault: 0.5}
Q4_0+importance:
  {block_limit: 0.42, row_limit: 0.44, gain_limit: 0.034, underflow: 2.2e-07,
   noise_floor: {block: 0.28, row: 0.3, gain: 2.2e-02}, smallest_fault: 0.7}
IQ4_NL:
  {block_limit: 0.077, row_limit: 0.25, gain_limit: 0.0046, underflow: 3.3e-06,
   noise_floor: {block: 0.051, row: 0.17, gain: 2.4e-03}, smallest_fault: 0.5}
IQ4_NL+importance:
  {block_limit: 0.58, row_limit: 0.65, gain_limit: 0.022, underflow: 3.3e-06,
   noise_floor: {block: 0.39, row: 0.43, gain: 1.4e-02}, smallest_fault: 1.0}
MXFP4:
  {block_limit: 0.17, row_limit: 0.39, gain_limit: 0.064, underflow: 0.0e+00,
   noise_floor: {block: 0.11, row: 0.26, gain: 4.2e-02}, smallest_fault: 0.7}
NVFP4:
  {block_limit: 0.085, row_limit: 0.15, gain_limit: 0.00098, underflow: 4.3e-03,
   noise_floor: {block: 0.057, row: 0.097, gain: 0.0e+00}, smallest_fault: 0.5}
Q6_K:
  {block_limit: 0.011, row_limit: 0.06, gain_limit: 0.00098, underflow: 8.3e-05,
   noise_floor: {block: 0.0074, row: 0.04, gain: 0.0e+00}, smallest_fault: 0.1}
Q6_K+importance:
  {block_limit: 0.063, row_limit: 0.23, gain_limit: 0.0068, underflow: 8.3e-05,
   noise_floor: {block: 0.042, row: 0.16, gain: 3.9e-03}, smallest_fault: 0.3}
Q5_K:
  {block_limit: 0.024, row_limit: 0.1, gain_limit: 0.0013, underflow: 5.3e-05,
   noise_floor: {block: 0.016, row: 0.068, gain: 2.0e-04}, smallest_fault: 0.2}
Q5_K+importance:
  {block_limit: 0.04, row_limit: 0.13, gain_limit: 0.0054, underflow: 5.3e-05,
   noise_floor: {block: 0.026, row: 0.088, gain: 2.9e-03}, smallest_fault: 0.2}
Q4_K:
  {block_limit: 0.05, row_limit: 0.2, gain_limit: 0.0039, underflow: 2.8e-05,
   noise_floor: {block: 0.033, row: 0.13, gain: 2.0e-03}, smallest_fault: 0.3}
Q4_K+importance:
  {block_limit: 0.078, row_limit: 0.24, gain_limit: 0.016, underflow: 2.8e-05,
   noise_floor: {block: 0.052, row: 0.16, gain: 9.9e-03}, smallest_fault: 0.3}
Q3_K:
  {block_limit: 0.12, row_limit: 0.36, gain_limit: 0.02, underflow: 2.0e-06,
   noise_floor: {block: 0.081, row: 0.24, gain: 1.3e-02}, smallest_fault: 0.5}
Q3_K+importance:
  {block_limit: 0.15, row_limit: 0.46, gain_limit: 0.073, underflow: 2.0e-06,
   noise_floor: {block: 0.098, row: 0.31, gain: 4.8e-02}, smallest_fault: 0.7}
Q2_K:
  {block_limit: 0.23, row_limit: 1.1, gain_limit: 0.027, underflow: 1.2e-06,
   noise_floor: {block: 0.15, row: 0.71, gain: 1.7e-02}, smallest_fault: null}
Q2_K+importance:
  {block_limit: 0.24, row_limit: 1.1, gain_limit: 0.15, underflow: 1.2e-06,
   noise_floor: {block: 0.16, row: 0.71, gain: 9.8e-02}, smallest_fault: null}
IQ4_XS:
  {block_limit: 0.057, row_limit: 0.22, gain_limit: 0.004, underflow: 7.4e-05,
   noise_floor: {block: 0.038, row: 0.15, gain: 2.0e-03}, smallest_fault: 0.3}
IQ4_XS+importance:
  {block_limit: 0.18, row_limit: 0.35, gain_limit: 0.02, underflow: 7.4e-05,
   noise_floor: {block: 0.12, row: 0.24, gain: 1.3e-02}, smallest_fault: 0.5}
IQ3_S:
  {block_limit: 0.14, row_limit: 0.76, gain_limit: 0.066, underflow: 7.8e-06,
   noise_floor: {block: 0.096, row: 0.51, gain: 4.3e-02}, smallest_fault: 0.7}
IQ3_S+importance:
  {block_limit: 0.18, row_limit: 0.81, gain_limit: 0.066, underflow: 7.8e-06,
   noise_floor: {block: 0.12, row: 0.54, gain: 4.3e-02}, smallest_fault: 1.0}
IQ3_XXS:
  {block_limit: 0.2, row_limit: 0.82, gain_limit: 0.072, underflow: 7.2e-06,
   noise_floor: {block: 0.14, row: 0.55, gain: 4.8e-02}, smallest_fault: 1.0}
IQ3_XXS+importance:
  {block_limit: 0.28, row_limit: 0.82, gain_limit: 0.072, underflow: 7.2e-06,
   noise_floor: {block: 0.18, row: 0.55, gain: 4.8e-02}, smallest_fault: 1.0}
IQ2_S:
  {block_limit: 0.24, row_limit: 1.1, gain_limit: 0.13, underflow: 2.7e-06,
   noise_floor: {block: 0.16, row: 0.75, gain: 8.7e-02}, smallest_fault: null}
IQ2_S+importance:
  {block_limit: 0.29, row_limit: 1.1, gain_limit: 0.14, underflow: 2.7e-06,
   noise_floor: {block: 0.19, row: 0.75, gain: 9.6e-02}, smallest_fault: null}
IQ2_XS+importance:
  {block_limit: 0.35, row_limit: 1.1, gain_limit: 0.074, underflow: 1.8e-06,
   noise_floor: {block: 0.23, row: 0.76, gain: 4.8e-02}, smallest_fault: null}
IQ2_XXS+importance:
  {block_limit: 0.43, row_limit: 1.5, gain_limit: 0.14, underflow: 2.8e-06,
   noise_floor: {block: 0.29, row: 0.97, gain: 9.3e-02}, smallest_fault: null}
IQ1_M:
  {block_limit: 0.53, row_limit: 1.6, gain_limit: 0.16, underflow: 1.8e-07,
   noise_floor: {block: 0.35, row: 1, gain: 1.1e-01}, smallest_fault: null}
IQ1_M+importance:
  {block_limit: 0.53, row_limit: 1.6, gain_limit: 0.18, underflow: 1.8e-07,
   noise_floor: {block: 0.35, row: 1, gain: 1.2e-01}, smallest_fault: null}
IQ1_S+importance:
  {block_limit: 0.52, row_limit: 1.4, gain_limit: 0.19, underflow: 1.9e-07,
   noise_floor: {block: 0.34, row: 0.92, gain: 1.3e-01}, smallest_fault: null}
TQ2_0:
  {block_limit: 0.47, row_limit: 1.4, gain_limit: 0.72, underflow: 8.9e-09,
   noise_floor: {block: 0.31, row: 0.95, gain: 4.8e-01}, smallest_fault: null}
TQ1_0:
  {block_limit: 0.47, row_limit: 1.4, gain_limit: 0.72, underflow: 1.0e-08,
   noise_floor: {block: 0.31, row: 0.94, gain: 4.8e-01}, smallest_fault: null}
