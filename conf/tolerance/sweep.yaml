# A float32 sweep against the same ablations made one at a time by NumPy in float64.
# A value may be off by its absolute limit plus `relative_limit` of itself.
kl_limit: 1.0e-5
logprob_limit: 1.0e-3
relative_limit: 1.0e-3
