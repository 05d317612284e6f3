name: real_candidate_logits
