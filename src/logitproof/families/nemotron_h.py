"""Nemotron-H and Nemotron 3. Each block is one sublayer: Mamba-2, attention without RoPE, an FFN, or experts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field

from logitproof.errors import VariantError
from logitproof.families.config_keys import (
    Count,
    Epsilon,
    PredictionLayers,
    Size,
    activation_function,
    require_no_problem,
    unread_keys,
    validated_keys,
)
from logitproof.families.experts import (
    GATING,
    SHARED_COUNT,
    SHARED_WIDTH,
    GroupedExpertsConfig,
    expert_keys,
    read_experts,
    read_shares,
    router_keys,
)
from logitproof.families.family import Family, GGUFValues, Hyperparameters, Places
from logitproof.families.gguf_keys import (
    EXPERT_WIDTH,
    FFN_WIDTH,
    HEADS,
    KV_HEADS,
    LAYER_NORM_EPSILON,
    MAX_COUNT,
    RMS_EPSILON,
    ArchitectureKeys,
    extent_keys,
)
from logitproof.families.places import (
    LATER_NORMS,
    OUTSIDE,
    PREDICTION,
    QKV,
    expert_places,
    shared_expert_places,
    with_paired_neighbours,
)
from logitproof.families.recurrent import mamba_places, read_recurrent, recurrent_keys, require_unlimited_time_step
from logitproof.families.tensor_map import Place
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.builder import Builder, Tap
from logitproof.graph.graph import Graph
from logitproof.graph.operators import Activate, Function, RmsNorm, Scores
from logitproof.graph.rope import single
from logitproof.layers.attention import attention, grouped_heads, head_problem
from logitproof.layers.ffn import Experts, ffn, routed_experts, routing, shared_expert
from logitproof.layers.recurrent import Recurrent, mamba2
from logitproof.layers.residual import project, write

BlockKind = Literal["mamba", "attention", "mlp", "moe"]
_BY_SIGN: dict[str, BlockKind] = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_BY_NAME: dict[str, BlockKind] = {"linear_attention": "mamba", "full_attention": "attention"}
_BY_NAME |= {x: x for x in get_args(BlockKind)}
_OTHER_NAMES = {
    **{"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"},
    **{"mamba_dt_limit": "time_step_limit", "layer_types": "layers_block_type"},
}
_INERT_KEYS = (
    *("num_hidden_layers", "auto_map", "chunk_size", "expand", "mamba_ssm_cache_dtype", "num_logits_to_keep"),
    *("moe_shared_expert_overlap", "mtp_hybrid_override_pattern", "mtp_layers_block_type", "use_mamba_kernels"),
    *("time_step_floor", "time_step_max", "time_step_min", "time_step_limit", "time_step_rank", "residual_in_fp32"),
    *("rescale_prenorm_residual", "norm_eps", "rms_norm_eps", "attention_head_dim", "rope_theta"),
)
_LATENT_SIZE = "moe_latent_size"


class _NemotronConfig(GroupedExpertsConfig):
    vocab_size: Size = 131072
    hidden_size: Size = 4096
    layers_block_type: Annotated[list[str], Field(min_length=1, max_length=MAX_COUNT)] | None = None
    hybrid_override_pattern: Annotated[str, Field(pattern=r"^[ME*-]+$", max_length=MAX_COUNT)] = "ME*-"
    tie_word_embeddings: bool = False
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = 8
    head_dim: Count = 128
    max_position_embeddings: Size = 4096
    layer_norm_epsilon: Epsilon = 1e-5
    intermediate_size: Size = 21504
    mlp_hidden_act: str = "relu2"
    ssm_state_size: Count = 128
    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    mamba_hidden_act: Literal["silu"] = "silu"
    n_groups: Count = 8
    conv_kernel: Count = 4
    use_conv_bias: bool = True
    n_routed_experts: Count = 8
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    num_nextn_predict_layers: PredictionLayers = 0


@dataclass(frozen=True, kw_only=True)
class NemotronH(Hyperparameters):
    kinds: tuple[BlockKind, ...]
    """Of each block that runs. One that predicts further tokens has attention, and then experts."""
    heads: int
    kv_heads: int
    head_size: int
    causal: bool = True
    norm_epsilon: float
    recurrent: Recurrent
    ffn_width: int
    activation: Function = "relu2"
    experts: Experts | None
    latent_width: int | None
    """Where the routed experts work on a narrower copy of their input."""

    def sublayers(self, layer: int) -> tuple[BlockKind, ...]:
        return self.kinds[layer : layer + 1] or ("attention", "moe")


class NemotronHFamily(Family[NemotronH]):
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[NemotronH, tuple[str, ...]]:
        given = {**values, **{new: values[old] for old, new in _OTHER_NAMES.items() if old in values}}
        config = validated_keys(_NemotronConfig, given, path)
        require_unlimited_time_step(given, path)
        if unknown := set(config.layers_block_type or ()) - set(_BY_NAME):
            raise VariantError(f"{path}: a block of the type {min(unknown)!r} has no native reference")
        kinds = tuple(_BY_NAME[name] for name in config.layers_block_type or ())
        kinds = kinds or tuple(_BY_SIGN[sign] for sign in config.hybrid_override_pattern)
        heads = config.num_attention_heads
        recurrent = Recurrent(
            heads=config.mamba_num_heads,
            value_size=config.mamba_head_dim,
            key_heads=config.n_groups,
            key_size=config.ssm_state_size,
            convolution_length=config.conv_kernel,
        )
        kv_heads, shared_units = config.num_key_value_heads or heads, config.moe_shared_expert_intermediate_size
        require_no_problem(recurrent.problem or head_problem(heads, kv_heads, *[config.head_dim] * 2), path)
        settings = NemotronH(
            vocab_size=config.vocab_size,
            width=config.hidden_size,
            layers=len(kinds),
            context_length=config.max_position_embeddings,
            tied_head=config.tie_word_embeddings,
            biased=frozenset({"routing", "conv"} if config.use_conv_bias else {"routing"}),
            prediction_layers=int(bool(config.num_nextn_predict_layers) and "moe" in kinds),
            kinds=kinds,
            heads=heads,
            kv_heads=kv_heads,
            head_size=config.head_dim,
            norm_epsilon=single(config.layer_norm_epsilon),
            recurrent=recurrent,
            ffn_width=config.intermediate_size,
            activation=activation_function(config.mlp_hidden_act, path),
            experts=replace(config.experts(path), shared_units=shared_units) if "moe" in kinds else None,
            latent_width=config.moe_latent_size,
        )
        known = {*_NemotronConfig.model_fields, *_OTHER_NAMES, *_INERT_KEYS}
        return settings, unread_keys(values, path, known, ("attention_bias", "mlp_bias", "use_bias", "sliding_window"))

    def read_keys(self, keys: ArchitectureKeys) -> NemotronH:
        extent, has_experts = keys.extent(), bool(keys.optional_size("expert_count"))
        without_keys, without_ffn = keys.blocks_without(KV_HEADS), keys.blocks_without(FFN_WIDTH)
        kinds: list[BlockKind] = [
            ("mamba" if layer in without_keys else "attention")
            if layer in without_ffn
            else "moe"
            if has_experts
            else "mlp"
            for layer in range(extent["layers"])
        ]
        heads, ffn_width, experts = keys.count(HEADS), keys.size(FFN_WIDTH, 1), None
        kv_heads, size = keys.count(KV_HEADS, heads), keys.count("attention.key_length", extent["width"] // heads)
        if problem := head_problem(heads, kv_heads, size, size):
            raise keys.error(HEADS, problem)
        keys.require("attention.value_length", size)
        # These keys decide nothing here, but llama.cpp refuses a file in which one has another type.
        for key in ("rope.dimension_count", SHARED_COUNT, GATING):
            keys.optional_size(key)
        keys.optional_real("rope.freq_base")
        keys.flag("rope.scaling.finetuned", default=False)
        if has_experts:
            units = keys.optional_size(EXPERT_WIDTH) or ffn_width // keys.count("expert_used_count")
            experts = read_experts(keys, units, gating="sigmoid", **read_shares(keys))
            experts = replace(experts, shared_units=keys.size(SHARED_WIDTH))
        return NemotronH(
            **extent,
            kinds=tuple(kinds),
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            causal=keys.flag("attention.causal", True),
            norm_epsilon=keys.real(RMS_EPSILON, keys.optional_real(LAYER_NORM_EPSILON), zero_allowed=True),
            recurrent=read_recurrent(keys),
            ffn_width=ffn_width,
            experts=experts,
            latent_width=keys.optional_size(_LATENT_SIZE),
        )

    def gguf_values(self, settings: NemotronH) -> GGUFValues:
        blocks = [settings.sublayers(layer) for layer in range(settings.layers + settings.prediction_layers)]
        experts = settings.experts
        keys: dict[str, Plain] = {
            **extent_keys(settings, settings.prediction_layers),
            FFN_WIDTH: [(experts.units if experts else settings.ffn_width) * (x[-1] in ("mlp", "moe")) for x in blocks],
            HEADS: settings.heads,
            KV_HEADS: [settings.kv_heads * ("attention" in kinds) for kinds in blocks],
            **dict.fromkeys(("attention.key_length", "attention.value_length"), settings.head_size),
            **dict.fromkeys((RMS_EPSILON, LAYER_NORM_EPSILON), settings.norm_epsilon),
            **recurrent_keys(settings.recurrent),
        }
        if experts:
            keys |= expert_keys(experts) | router_keys(experts.route) | {SHARED_WIDTH: experts.shared_units}
            keys |= {_LATENT_SIZE: settings.latent_width} if settings.latent_width else {}
        return keys, {}

    def for_settings(self, settings: NemotronH) -> Self:
        return replace(self, architecture=NEMOTRON_H_MOE.architecture) if settings.experts else self

    def build(self, g: Builder, settings: NemotronH) -> Graph:
        norm, size = RmsNorm(epsilon=settings.norm_epsilon), settings.head_size
        head_map = grouped_heads(settings.heads, settings.kv_heads)
        scores = Scores(head_size=size, head_map=head_map, scale=single(size**-0.5), causal=settings.causal)
        stream = g.embed()
        for layer in g.blocks():
            for kind in (kinds := settings.sublayers(layer)):
                role = "resid_post" if kind == kinds[-1] else ""
                if kind in ("mlp", "moe"):
                    stream = write(
                        g, "ffn", stream, _feed(g, g.norm("ffn_norm", stream, norm), settings, kind), role=role
                    )
                    continue
                x = g.norm("attn_norm", stream, norm)
                heads = mamba2(g, x, settings.recurrent, norm) if kind == "mamba" else attention(g, x, scores, None)
                stream = write(g, "attn", stream, project(g, "attn", heads), role=role)
        return g.finish(stream, norm)

    def places(self, settings: NemotronH, layer: int | None) -> Places:
        if layer is None:
            return {
                **OUTSIDE,
                "embed": ("model.embeddings", "token_embd"),
                "final_norm": ("model.norm_f", "output_norm"),
            }
        kinds = settings.sublayers(layer)
        places = {**PREDICTION, **dict.fromkeys(("attn_norm", "ffn_norm"), ("norm", "attn_norm"))}
        if kinds == ("mamba",):
            return {**places, **mamba_places("mixer", settings.recurrent)}
        if kinds == ("mlp",):
            return {**places, "up": ("mixer.up_proj", "ffn_up"), "ffn_out": ("mixer.down_proj", "ffn_down")}
        output = "latent_out" if settings.latent_width else "routed_out"
        up = Place("mixer.experts.{}.up_proj", otherwise=Place("mixer.experts.up_proj", suffix=False))
        attending = {role: (f"mixer.{role}_proj", QKV[role][1]) for role in "qkv"}
        return {
            **places,
            **({"ffn_norm": LATER_NORMS["ffn_norm"]} if len(kinds) > 1 else {}),
            **with_paired_neighbours(attending, settings.heads, settings.kv_heads),
            "attn_out": ("mixer.o_proj", "attn_output"),
            "latent_in": ("mixer.fc1_latent_proj", "ffn_latent_down"),
            "routed_out": ("mixer.fc2_latent_proj", "ffn_latent_up"),
            **expert_places(output, "mixer"),
            "up": (up, "ffn_up_exps"),
            **shared_expert_places("mixer.shared_experts"),
        }


def _feed(g: Builder, x: Tap, settings: NemotronH, kind: BlockKind) -> Tap:
    activation, layer = Activate(function=settings.activation), settings.experts
    if kind == "mlp" or layer is None:
        return project(g, "ffn", ffn(g, x, settings.ffn_width, activation, gated=False))
    chosen = routing(g, x, layer)
    if settings.latent_width:
        narrow = g.linear("latent_in", x, settings.latent_width)
        narrow = routed_experts(g, "latent_out", narrow, chosen, layer, activation, gated=False)
        routed = g.linear("routed_out", narrow, settings.width)
    else:
        routed = routed_experts(g, "routed_out", x, chosen, layer, activation, gated=False)
    return g.add("ffn_out", routed, shared_expert(g, x, layer.shared_units, activation, gated=False))


NEMOTRON_H = NemotronHFamily(
    architecture="nemotron_h",
    model_type="nemotron_h",
    buffers=r"mtp\..*",
    renames={
        r"^backbone\.": "model.",
        # A GGUF holds the two sublayers that predict the next token as one block.
        r"^mtp\.layers\.1\.norm\.": "model.layers.{layers}.post_attention_layernorm.",
        r"^mtp\.layers\.1\.final_layernorm\.": "model.layers.{layers}.shared_head.norm.",
        r"^mtp\.layers\.[01]\.": "model.layers.{layers}.",
    },
    prediction_blocks="kept",
    llamacpp_labels={"scan": "mamba2_y_add_d", "resid_post": "nemotron_h_block_out"},
)
NEMOTRON_H_MOE = replace(NEMOTRON_H, architecture="nemotron_h_moe")
