"""Why llama.cpp and transformers differ on an architecture's pair, as read in the source of both.

The census fails on a difference that is not listed here, and on a listed one that it does not find.
"""

_HALF_ROTATED = "Without a `partial_rotary_factor`, the converter rotates half of a head, and transformers all."
_EXAONE_WINDOW = "llama.cpp has windows, and blocks without RoPE, only in a model of 64 blocks, such as the 32B."
_NO_POOLING = "The converter does not write the pooling that `modules.json` names."
_LATENT_EPSILON = "llama.cpp gives the latents' norms `rms_norm_eps`, and transformers always 1e-6."
_NO_EPSILON = "llama.cpp does not read the file's epsilon for this architecture, and normalizes with none."

DIFFERENCES = {
    "BambaForCausalLM": "The converter reorders Q and K as if whole heads were rotated, but only half of each is.",
    "BertForSequenceClassification": "The converter drops the pooler, whose output is the classifier's input.",
    "BloomModel": _NO_POOLING,
    "CamembertModel": "Positions start after the padding token's, and the converter keeps the rows before them.",
    "ChameleonForConditionalGeneration": (
        "llama.cpp masks the logits of tokens 4 to 8195, and aborts on a vocabulary as small as this one."
    ),
    "DistilBertForSequenceClassification": "llama.cpp's classifier takes a tanh where transformers takes a ReLU.",
    "Dots3NoteForCausalLM": "In the indexer, llama.cpp rotates a head's two halves, and transformers its neighbours.",
    "Exaone4ForCausalLM": _EXAONE_WINDOW,
    "Exaone4_5_ForConditionalGeneration": _EXAONE_WINDOW,
    "Gemma3nForCausalLM": (
        "For the FFN's sparsity, llama.cpp divides the variance by n - 1 and transformers by n. "
        "That matters less at published widths."
    ),
    "GlmForCausalLM": "The converter looks for ChatGLM's `layernorm_epsilon`, and writes 1e-5 for any `rms_norm_eps`.",
    "GlmOcrForConditionalGeneration": _HALF_ROTATED,
    "GptOssForCausalLM": "llama.cpp rounds the ends of YaRN's ramp, which the config's `truncate` forbids.",
    "Lfm2MoeForCausalLM": "The converter drops `routed_scaling_factor`, which is 1 by default and 1.25 here.",
    "LlamaModel": _NO_POOLING,
    "MellumForCausalLM": "llama.cpp rotates the blocks that have a window with the other blocks' base.",
    "MiniMaxM3SparseForConditionalGeneration": "llama.cpp attends to every key unless flash attention is on.",
    "MistralForCausalLM": "The converter writes this model as a Llama, for which llama.cpp has no window.",
    "Qwen2VLModel": _NO_POOLING,
    "SolarOpenForCausalLM": _HALF_ROTATED,
    "Starcoder2ForCausalLM": "llama.cpp has no window for this architecture.",
    "T5EncoderModel": _NO_POOLING,
}
# These change so little that a file's rounding may hide them, so any verdict is accepted.
SLIGHT_DIFFERENCES = {
    "FalconMambaForCausalLM": "llama.cpp gives the mixer's norms `layer_norm_epsilon`, not `mixer_rms_eps`.",
    "Glm4MoeLiteForCausalLM": _LATENT_EPSILON,
    "GlmMoeDsaForCausalLM": _LATENT_EPSILON,
    "HYV4ForCausalLM": _LATENT_EPSILON,
    "HunYuanVLForConditionalGeneration": "llama.cpp puts text at position 0 on RoPE's fourth axis, the slowest.",
    "KimiLinearForCausalLM": _LATENT_EPSILON,
    "MiniCPM3ForCausalLM": _LATENT_EPSILON,
    "Qwen2VLForConditionalGeneration": _NO_EPSILON,
    "Qwen2_5_VLForConditionalGeneration": _NO_EPSILON,
}
