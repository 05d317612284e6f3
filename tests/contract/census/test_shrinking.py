import transformers

from logitproof.contract.census.shrinking import shrunk


def test_a_key_is_shrunk_under_whichever_name_the_config_keeps_it():
    config = transformers.Qwen3MoeConfig(**shrunk(transformers.Qwen3MoeConfig()))
    assert (config.num_experts, config.num_experts_per_tok, config.hidden_size) == (8, 2, 128)


def test_every_kind_of_block_is_kept_with_a_window_that_a_prompt_exceeds():
    config = transformers.Gemma3Config(**shrunk(transformers.Gemma3Config()))
    assert config.text_config.layer_types == ["sliding_attention"] * 5 + ["full_attention"]
    assert (config.text_config.sliding_window, config.vision_config.num_hidden_layers) == (12, 3)
