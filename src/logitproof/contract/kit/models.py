"""The models of the kit, and what each is there to show."""

from dataclasses import dataclass, replace
from random import Random
from typing import Any

from logitproof.contract.planting.configs import config_with
from logitproof.families import MODEL_TYPES
from logitproof.families.rope_config import LOCAL
from logitproof.families.tiny import TinySizes

_CHATML = (
    "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_EACH_MESSAGE = "{% for message in messages %}"
_DEFAULT_SYSTEM = (
    "{% if loop.first and messages[0]['role'] != 'system' %}"
    "{{ '<|im_start|>system\nYou are a helpful harbour clerk<|im_end|>\n' }}{% endif %}"
)


def _sizes() -> TinySizes:
    sizes = TinySizes(Random(0), portable=True)
    # No family has this base by default, so an engine that does not read it shows.
    sizes.rope["rope_theta"] = sizes.yarn["rope_theta"] = 3e4
    sizes.layers, sizes.more_layers, sizes.window, sizes.ffn_width = 2, 4, 8, 64
    sizes.expert_width = sizes.experts["moe_intermediate_size"] = sizes.grouped_experts["moe_intermediate_size"] = 32
    return sizes


_SIZES = _sizes()


@dataclass(frozen=True)
class KitRecipe:
    config: dict[str, Any]
    shows: str
    pretokenizer: str | None = None
    """This replaces the one that the family's publisher uses."""
    template: str | None = None
    has_older_keys: bool = True
    """Without them, RoPE is stated only as transformers 5 saves it."""
    whole_model: str | None = None
    """The family is published only inside this class of transformers, which also has an image encoder."""


def _recipe(model_type: str, shows: str, /, **settings: Any) -> KitRecipe:
    return KitRecipe(config_with(_SIZES, model_type) | settings, shows)


def _rope(model_type: str, /, **changes: Any) -> dict[str, Any]:
    return {**config_with(_SIZES, model_type)["rope_parameters"], **changes}


_PLAIN = {"rope_parameters": _SIZES.rope}
_LLAMA = _recipe("llama", "grouped heads, and a RoPE base", **_PLAIN, attention_bias=False)
_EVERY_OTHER = {"num_hidden_layers": 2, "full_attention_interval": 2}
_GEMMA3_LOCAL = {LOCAL: {"rope_type": "default", "rope_theta": 1e4}}
"""Every published Gemma 3 has this base, and a second fault would hide a wrong window."""
_PHI3 = {**_PLAIN, "original_max_position_embeddings": _SIZES.context_length}

RECIPES: dict[str, KitRecipe] = {
    "llama": _LLAMA,
    "llama-bias": _recipe("llama", "biases in attention and the FFN", **_PLAIN, mlp_bias=True),
    "llama-rope-parameters": replace(_LLAMA, shows="a RoPE base only in rope_parameters", has_older_keys=False),
    "llama3": _recipe(
        "llama",
        "Llama 3's RoPE scaling, and a tied head",
        rope_parameters=_rope("llama", original_max_position_embeddings=64),
        attention_bias=False,
        tie_word_embeddings=True,
    ),
    "smollm2": replace(
        _LLAMA,
        shows="digits split one by one, and a default system prompt",
        pretokenizer="smollm",
        template=_EACH_MESSAGE + _DEFAULT_SYSTEM + _CHATML,
    ),
    "mistral": _recipe("mistral", "linear RoPE scaling, and wide heads"),
    "mistral-window": _recipe("mistral", "a sliding window", **_PLAIN, sliding_window=_SIZES.window),
    "mixtral": _recipe("mixtral", "11 experts, with normalized shares"),
    "ministral3": _recipe(
        "ministral3",
        "YaRN, and queries that grow from position 32",
        rope_parameters=_rope("ministral3", original_max_position_embeddings=32, factor=32.0),
    ),
    "qwen2": replace(_recipe("qwen2", "biases on Q, K and V, and a chat template"), template=_EACH_MESSAGE + _CHATML),
    "qwen3": _recipe("qwen3", "norms on Q and K, and wide heads", **_PLAIN),
    "qwen3-yarn": _recipe("qwen3", "YaRN, with its magnitude"),
    "qwen3-moe": _recipe("qwen3_moe", "12 experts", moe_intermediate_size=32),
    "qwen3-vl-moe": _recipe(
        "qwen3_vl_moe_text", "RoPE in sections, and 11 experts", moe_intermediate_size=32, norm_topk_prob=True
    ),
    "qwen3-next": _recipe("qwen3_next", "a gated delta net with fused inputs", full_attention_interval=2),
    "qwen3.5": replace(
        _recipe("qwen3_5_text", "a gated delta net, and gated attention", **_EVERY_OTHER),
        whole_model="Qwen3_5ForConditionalGeneration",
    ),
    "qwen3.5-moe": replace(
        _recipe("qwen3_5_moe_text", "a gated delta net, and a gated shared expert", **_EVERY_OTHER),
        whole_model="Qwen3_5MoeForConditionalGeneration",
    ),
    "phi3": _recipe("phi3", "fused tensors", **_PHI3),
    "phi3-longrope": _recipe("phi3", "LongRoPE, on half of each head"),
    "phi3-window": _recipe("phi3", "a sliding window", **_PHI3, sliding_window=_SIZES.window),
    "gemma2": _recipe("gemma2", "a sliding window, and soft caps"),
    "gemma3": _recipe(
        "gemma3_text", "a sliding window, and two kinds of RoPE", rope_parameters=_rope("gemma3_text", **_GEMMA3_LOCAL)
    ),
    "gemma4": _recipe("gemma4_text", "a logit cap of 8, shared keys, and experts"),
    "gemma4-unified": _recipe("gemma4_unified_text", "a logit cap of 8, and keys used as values"),
    "gpt-oss": _recipe("gpt_oss", "sinks, a sliding window, and clamped experts", head_dim=64),
    "gpt-oss-yarn": _recipe(
        "gpt_oss", "YaRN with unrounded bounds", head_dim=64, rope_parameters=_SIZES.yarn | {"truncate": False}
    ),
    "deepseek-v3": _recipe("deepseek_v3", "latent attention, YaRN, and groups of experts", scoring_func="sigmoid"),
    "glm4-moe": _recipe("glm4_moe", "partial rotation, and groups of experts"),
    "glm-moe-dsa": _recipe(
        "glm_moe_dsa", "an indexer whose choice two blocks share", topk_method="noaux_tc", moe_layer_freq=1
    ),
    "minimax-m2": _recipe("minimax_m2", "norms across all heads, and a sigmoid router", shared_intermediate_size=0),
    "gpt2": _recipe("gpt2", "LayerNorm, and learned positions", n_ctx=_SIZES.context_length, n_inner=4 * _SIZES.width),
    "gpt-neox": _recipe("gpt_neox", "attention beside the FFN", intermediate_size=4 * _SIZES.width),
    "lfm2": _recipe("lfm2", "short convolutions", block_dim=_SIZES.width, block_ff_dim=_SIZES.ffn_width),
    "granitemoehybrid": _recipe("granitemoehybrid", "Mamba-2, experts, and no RoPE", position_embedding_type="nope"),
    "nemotron-h": _recipe(
        "nemotron_h",
        "Mamba-2, and a squared ReLU",
        layers_block_type=["linear_attention", "mlp", "full_attention", "mlp"],
    ),
    "nemotron-h-moe": _recipe("nemotron_h", "Mamba-2, and groups of experts"),
}
# A family with no recipe of its own gets its usual small model.
RECIPES |= {
    each.removesuffix("_text").replace("_5", ".5").replace("_", "-"): _recipe(each, "the family's own layers")
    for each in MODEL_TYPES
    if all(recipe.config["model_type"] != each for recipe in RECIPES.values())
}
