# The allowances and thresholds that belong to no single profile. The code reads one as threshold("section.key").

# One step of an engine, judged on its own inputs.
steps:
  # A step profile's limit is this many standard deviations of its rounding.
  limit_sigmas: 7
  # Router logits this close can give equal float32 probabilities, and then either expert is right.
  router_tie: 1.0e-6
  # Kernels divide in different orders, so an activation this close to a tie may round to 8 bits either way.
  int8_tie: 1.0e-4
  # The least of 32 normally distributed weights lies this many standard deviations below zero.
  block_minimum_sigmas: 2
  # An engine's score below this stands for minus infinity.
  masked_below: -1.0e+4
  # A server's float32 probabilities underflow not far below this log-probability.
  least_log_probability: -80.0

# A large model's products, judged by random projections. docs/reference/tolerances.md gives the chance of a miss.
projections:
  # There are this many normally distributed directions, drawn from this seed.
  count: 16
  seed: 20261
  # A token is computed in full unless its estimated error is this many times below the limit.
  margin: 4
  # All tokens are computed in full if less than this share of them is cleared.
  least_cleared: 0.5

# The random errors with which a span's noise is measured, and how much noise a pass can bear.
noise:
  # A float32 sum errs by at least this many rounding steps, and by this multiple of the root of its length.
  least_float32_steps: 4
  float32_steps_by_root: 0.5
  # Flash attention on a CPU adds up in float16, and the variance of its error grows by one for this many keys.
  keys_for_flash_error: 4
  # These are the longest chunks in which transformers and llama.cpp take a recurrent layer, in tokens.
  delta_rule_chunk: 64
  state_space_chunk: 256
  # The median token is judged only in a tap of at least this many.
  least_tokens_for_median: 8
  # More draws cannot excuse a tap that is this many times over its limit.
  beyond_chance: 100
  # Where single tokens fail after a delta net, their noise is measured again with errors this many times as large,
  # and divided by as much. That finds a jump which rounding sets off only now and then.
  magnified_for_jumps: 3
  # A tap is undecided if near ties in a router leave out more than this share of its tokens.
  most_left_out: 0.25
  # Where rounding alone moves a tap by this share of its length, a real fault would be within the limit too.
  too_noisy: 0.1
  # A 4-bit KV cache moves attention by more than that. Up to this share, a tap that is wholly wrong still fails.
  too_noisy_with_quantized_cache: 0.25

# Solving for the final norm's output from the logits, to measure their gain.
head_input:
  # The vocabulary must be this many times the model's width, and at most this many times are used.
  least_rows_by_width: 2
  most_rows_by_width: 4
  # This leaves out directions that the head barely reads, which would only magnify the logits' rounding.
  damping: 1.0e-6

# The search for a known fault that reproduces an engine's error.
diagnosis:
  # Faults explain a failed tap only if they leave no more than this share of its error.
  most_left: 0.5
  # They are judged in full only if the screening puts the tap within this many times its limit.
  most_screened_limits: 30
  # A fault is fitted only if the cosine between its effect and the error is above this.
  least_likeness: 0.3
  # Up to this many faults are combined, while each leaves no more than this share of the error before it.
  most_faults: 4
  worth_adding_to: 0.85
  # One of several faults is dropped if the others alone leave no more than this multiple of their misfit.
  needless_fault: 1.5
  # A factor that is fitted below this share of its least guess may stand for zeros.
  almost_zero: 1.0e-2
  # Relative noise above this can hide a fault, so the passing tap with the largest error is searched.
  noise_that_can_hide: 1.0e-4
  # That error is this quantile over the tokens, and it is searched in any engine above this multiple of its noise.
  suspicious_quantile: 0.75
  suspicious_multiple: 0.8
  # Rounding is unrelated to any fault, so one that leaves only this share of an error within the noise is real.
  most_left_in_noise: 0.6
  # Among n values, a wrong guess does that by chance about 0.6^n of the time, so fewer than this are not searched.
  least_values_in_noise: 32
  # A smaller error may come from one rounded constant, so a fault must leave less of it.
  most_left_of_small_error: 0.3
  # A weight's row is damaged if its squared error is this many times the median, and at most this share of rows are.
  damaged_row_energy: 1.0e+3
  most_damaged_rows: 0.25

# Which of two models a trace or a server follows, where the file and its source differ.
held_model:
  # It is surely nearer to one by this many standard errors, over at least this many tokens.
  sigmas: 6
  least_tokens: 8

# Pairing an engine's values with the reference's without names. These choose what is compared, and never what passes.
pairing:
  # Within this relative distance, two values are the same one. The second and third are for a trace in 16 bits.
  exact_in_float32: 1.0e-5
  exact_in_float16: 5.0e-4
  exact_in_bfloat16: 4.0e-3
  # A value this close is paired unless later values show that the engine did not go on from it.
  close: 0.05
  # One that is this near, or has this cosine, is paired if later values hold this share of the change that it makes.
  near: 0.5
  least_cosine: 0.3
  least_share_if_far: 0.6
  # That share is trusted to this many standard errors.
  sigmas: 3
  # A later value shows nothing if it changes by less than this share of the distance.
  least_effect: 0.01
  # No trial is made within this multiple of the distance that the same pair had in earlier blocks.
  like_earlier_blocks: 3
  # A value belongs to another site if that one is nearer to it by this factor.
  much_nearer: 0.9
  # Failing pairs are dropped if the next failing one keeps less than this share of its error without them.
  stray: 0.5
  # The search for a cause ends at a guess that leaves this share of the error, and combines up to this many.
  surely_explained: 0.02
  most_guesses_together: 2
  # It is made only for a value of at least this many numbers.
  least_numbers_to_explain: 16
  # At most this many changes of the file's keys are tried on the engine, or this many on a large model.
  most_keys: 60
  most_keys_if_large: 12

# What the prompts must reach.
coverage:
  # The long probe goes past a window by this many tokens, or by this share of the window if that is more.
  least_tokens_beyond: 16
  share_beyond: 0.125
  # With a shorter context, the probes would hardly reach RoPE and the mask.
  least_context: 16

# Learning how a checkpoint's tensors became a file's. This only pairs them, and the limits of `weights` judge them.
learning:
  # A row is the source's within its type's limit, but that is kept between these relative errors.
  least_line_error: 1.0e-5
  most_line_error: 0.75
  # A recipe holds in a block if this share of the sampled rows are the source's.
  fitting_lines: 0.98
  # A tensor within this relative error of the source's is still its partner, as in a fine-tune.
  loose_error: 0.25
  # The activations cannot tell a scale this near to 1 from rounding, so it is never taken for the converter's intent.
  least_scale: 0.02
  # It is this much where a source in 4 bits is quantized again.
  least_scale_if_few_levels: 0.1

# A file's weights against its source's, besides the limits in weights.yaml.
weights:
  # A fitted gain may stray by this many standard errors by chance.
  gain_sigmas: 6
  # A ternary model in a ternary type keeps all but the rounding of its scales, which is below this share of a row.
  nearly_exact: 0.01
  # Two programs that merge one adapter add in different orders. This counts float32 epsilons of a row's largest weight.
  merge_epsilons: 2
  # Undoing a factor or an offset rounds by up to this many float32 epsilons.
  undoing_epsilons: 4
  # A tensor that went through bfloat16 has a relative error of about 1.7e-3, and at worst this.
  sixteen_bit_error: 2.5e-3
  # Half a step of each 8-bit float is this share of the value.
  F8_E4M3: 0.0625
  F8_E5M2: 0.125
  # Rounding a source of at most this many bits a weight can have a direction, which makes up to this share of its error.
  few_levels_bits: 5
  most_bias: 0.7
  # The order test samples this many weights of a matrix, which show an update of 1% a hundred times over.
  order_test_weights: 1048576
  # An undeclared importance matrix is tried if more than this share of the quantized tensors differ.
  undeclared_importance: 0.25
  # The source is another model if more than this share of the unquantized tensors differ.
  another_model: 0.5
  # A GGUF is another model unless at least one in this many of its tensors has the same name and shape.
  alike_one_in: 3
  # Without built-in steps, a source is another model if the file has more matrices than this and shares none with it.
  most_unmatched: 3
  # A tensor is damaged, and not another one, if less than this share of its rows or blocks differ.
  most_damaged: 0.5
  # It comes from other weights if more than this share of its sound parts have reversed pairs.
  disordered_parts: 0.75
  # Values in their right places correlate by about 0.95 even at two bits, and unrelated ones by less than this.
  same_values: 0.6
  # A recurrent layer's rates match a known wrong form within these relative and absolute errors.
  rates_relative: 1.0e-5
  rates_absolute: 1.0e-6

# How much of an adapter's update a file holds, as a share of that update.
merge:
  # The share may be off by this much, and by this many times the file's relative error, since quantizers clip.
  least_bias: 0.02
  bias_per_noise: 0.7
  # About this share of the boundaries between a quantizer's levels are bfloat16 numbers.
  tied_boundaries: 0.0625
  # A weight whose share is known more closely than this is not pooled with those whose shares are not.
  clear_tolerance: 0.25
  # A weight with a larger relative error than this has some other fault, in any type.
  most_noise: 0.7
  # A row of an adapter's GGUF may be off by this many times its two factors' row limits, and in float32 by this share.
  factor_roundings: 2
  least_factor_error: 1.0e-5

# A file's keys and tokenizer.
file:
  # Converters compute RoPE's factors and magnitude in float32, each in its own order, within this relative error.
  rope_rounding: 1.0e-5
  # Two tables of RoPE factors are the same within these relative and absolute errors.
  table_relative: 1.0e-5
  table_absolute: 1.0e-8
  # A GGUF stores a default for sampling in float32, within this relative error.
  sampling_rounding: 1.0e-6
  # An unknown kind of tokenizer is the file's fault if more than this share of the texts differ.
  most_texts_differing: 0.5
  # The passes that measure a large model's KL take this many multiplications, but at least this many tokens.
  kl_multiplications: 1.4e+11
  least_kl_tokens: 256
  # Those tokens are the openings of the prompts. Prompts are left out rather than cut to fewer tokens than this.
  least_kl_opening: 32
  # A working model's perplexity on the built-in story is below this, and below this share of its vocabulary.
  most_perplexity: 250.0
  most_perplexity_by_vocabulary: 0.5

# `repair` refuses to turn a fine-tune into its base.
repair:
  # A tensor that lost half of its rows, or that training changed by its own length, has a cosine of 0.71.
  least_cosine_after_training: 0.75
  # Damage reaches no more than this share of the weights, or this many.
  most_damaged_share: 0.125
  most_damaged_tensors: 3

# How the sublayers of a family with no native reference are found.
writers:
  # A block's input and its writers' outputs add up to its output within this share of a row. float32 leaves 1e-7.
  sum_error: 1.0e-5
  # A writer mixes the tokens if other earlier tokens change its last row by more than this share.
  least_mixing: 1.0e-4

# How a GGUF's tensors are paired with a network's parameters when the source has only its config.
from_config:
  # Two values count as equal within this share of a row, so that float32's rounding decides nothing.
  equal_within: 1.0e-4
  # Another origin is taken if the stage's values then agree with llama.cpp's in this many more digits, all told.
  least_gain: 0.1

# The checks of a steering vector.
steering:
  # A real vector must change some logit by more than this.
  least_change: 1.0e-3
  # The two sets of prompts must separate with at most this p-value.
  most_p_value: 0.05

# The acceptance contract.
contract:
  # A tap that a planted fault moves by less than this share of a row's length is not held to show it.
  observable: 5.0e-5
  # In an engine that rounds, the fault must move the usual row of a tap by this many times what the rounding does.
  observable_in_noise: 10
  # At least this share of the planted faults must be named, and at most this share may be inconclusive.
  least_named: 0.95
  most_inconclusive: 0.25
  # With transformers as the reference, these shares of the faults planted in files must be found, and named.
  least_found_on_general_path: 0.95
  least_named_on_general_path: 0.8
  # At most this share of the census's pairs may be inconclusive.
  most_inconclusive_in_census: 0.1

# `diff` takes a smaller change of a figure for none, because a sweep is exact only to this.
changes:
  relative: 1.0e-3
  absolute: 1.0e-5
