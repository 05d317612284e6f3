# How far a packed checkpoint's weight may lie from its source. docs/reference/models.md says what passes.
#
# A step is the distance between two levels, which the file's own scales give. So one profile serves every format.
limits:
  # With plain rounding, a stray this many steps beyond its nearest level's range fails. A smaller one is inconclusive.
  stray: 0.25
  # With optimized rounding, this bounds the mean error of 32 neighbours, in steps of 4 bits or fewer.
  # It is divided by the row's usual error if that is above 1.
  block: 2
  # With optimized rounding, these bound how far one row is scaled, and shifted in steps.
  row_gain: 0.5
  row_shift: 0.5
  # These bound the same for a whole matrix with strays or folds, and its usual error.
  gain: 0.004
  shift: 0.25
  typical: 0.63
  # This bounds the share of a matrix's energy that clipping removes, beyond what rounding does.
  clipping: 0.02
  # This bounds the largest level over the largest weight.
  reach: 4
# These are the worst honest values from llm-compressor, GPTQModel and AutoAWQ on SmolLM2-135M.
noise_floor: {block: 1.1, row_gain: 0.27, typical: 0.42, shift: 0.003, row_shift: 0.07, reach: 1.3}

# Packers compute in bfloat16 at worst, and each such rounding changes a number by up to this share.
arithmetic: 3.91e-3
# A float16 scale below 6e-5 loses precision, which moves a level by up to this much.
underflow: 1.0e-5
# A packer may clip a weight by this share of its group's largest level. AWQ's search stops at 0.82.
most_clipped: 1.0
# The rounding counts as optimized if more than this share of the matrices have weights off their nearest levels.
optimized_share: 0.25
# Error feedback is accepted if chance would leave its mark less often than this.
feedback_chance: 1.0e-3
# Two matrices hold a fold if the logarithms of their channels' factors oppose each other with this correlation.
fold_correlation: 0.5
# Without built-in steps, folding must change transformers' logits by less than this share of their length.
fold_error: 1.0e-4
