# The model of the acceptance contract. It has no tokenizer.
name: synthetic
type: f32
generated:
  seed: 37
  # At the usual 0.02, attention is so flat that faults in it hardly reach the logits.
  scale: 0.1
  sha256: 9f47bd8101777ad5885f79bf8aa3e05443fb11dd72596eefce46919d1cf83eb7
  config:
    model_type: llama
    architectures: [LlamaForCausalLM]
    vocab_size: 32
    hidden_size: 16
    intermediate_size: 32
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 4
    max_position_embeddings: 16
    rms_norm_eps: 1.0e-5
    rope_theta: 10000.0
    hidden_act: silu
    tie_word_embeddings: true
