"""Reads a GGUF in Ollama's dialect as the text model that Ollama runs, which llama.cpp alone would not load.

Ollama translates such files in its `llama/compat` folder. Here a file counts as Ollama's only if it has something that
Ollama's converter alone writes. A key that is missing, or one stray tensor, is a fault and no sign of Ollama.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile
from logitproof.formats.gguf_writer import Plain, typed
from logitproof.model.vocabulary import GEMMA4_BPE, PRETOKENIZER_KEY, SENTENCEPIECE, key_of

_MEDIA_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.")
_MEDIA_KEYS = ("vision", "audio", "mm")
_OLLAMAS_PREDICTION_BLOCKS = "mtp."
_OLLAMAS_KEYS = {f"tokenizer.ggml.{name}" for name in ("add_padding_token", "add_unknown_token", "eos_token_ids")}
# Only the sizes with this context have scaled RoPE, and Ollama tells them by it.
_GEMMA3_LONG_CONTEXT = 131072

KeyValues = dict[str, Plain]
"""Each key is given without the architecture's name, unless it is the tokenizer's."""


@dataclass(frozen=True, kw_only=True)
class _Dialect:
    """Says how Ollama's files of one architecture differ from llama.cpp's."""

    architecture: str | None = None
    """This is llama.cpp's name for the architecture, if it differs."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """This maps Ollama's names for keys to llama.cpp's."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """This maps patterns in Ollama's names for tensors to what llama.cpp has there."""
    pretokenizer: str | None = None
    """Ollama uses this where a file names none."""
    settings: Callable[[Mapping[str, Any], GGUFFile], KeyValues] = lambda *_: {}
    """Takes the file's settings and the file, and returns the values that Ollama uses in their place."""


def as_text_model(file: GGUFFile) -> GGUFFile:
    """Sets an image or sound encoder apart, and translates Ollama's dialect. `adaptation` lists what that changed."""
    media = {name: tensor for name, tensor in file.tensors.items() if is_media(name)}
    if file.adaptation or file.media_tensors or len(media) == len(file.tensors):
        return file
    architecture = file.architecture
    media_keys = {key for key in file.fields if key.startswith(tuple(f"{architecture}.{x}." for x in _MEDIA_KEYS))}
    dialect = _DIALECTS.get(architecture, _Dialect())
    renamed, changes = _renamed(file, dialect)
    is_ollamas = bool(changes or media_keys or _OLLAMAS_KEYS & file.fields.keys())
    if is_ollamas:
        media |= {name: each for name, each in file.tensors.items() if name.startswith(_OLLAMAS_PREDICTION_BLOCKS)}
        file, assumed = _completed(renamed, dialect)
        changes += assumed
        if media:
            changes.append(f"{len(media)} tensors beside the text model left out")
    return replace(
        file,
        fields={key: value for key, value in file.fields.items() if key not in media_keys},
        tensors={name: tensor for name, tensor in file.tensors.items() if name not in media},
        media_tensors=media,
        adaptation=", ".join(changes) or None,
    )


def is_media(tensor: str) -> bool:
    """Says whether a tensor of this name belongs to an image or sound encoder."""
    return tensor.startswith(_MEDIA_TENSORS)


def _renamed(file: GGUFFile, dialect: _Dialect) -> tuple[GGUFFile, list[str]]:
    """Returns the file under llama.cpp's names, and a note of each kind of change. A tensor keeps its own `name`."""
    fields, tensors, offsets = dict(file.fields), dict(file.tensors), dict(file.tensor_offsets)
    old, changes = file.architecture, []
    if (new := dialect.architecture or old) != old:
        fields = {re.sub(rf"^{old}\.", f"{new}.", key): value for key, value in fields.items()}
        fields[ARCHITECTURE] = typed(new)
        changes.append(f"the architecture {old} as {new}")
    for theirs, ours in dialect.keys.items():
        if value := fields.pop(f"{new}.{theirs}", None):
            fields.setdefault(f"{new}.{ours}", value)
            changes.append(f"{theirs} as {ours}")
    for pattern, replacement in dialect.tensors.items():
        names = {name: other for name in tensors if (other := re.sub(pattern, replacement, name)) not in tensors}
        tensors = {names.get(name, name): tensor for name, tensor in tensors.items()}
        offsets |= {other: offsets[name] for name, other in names.items()}
        changes += [f"{name} as {other}" for name, other in list(names.items())[:1]]
    return replace(file, fields=fields, tensors=tensors, tensor_offsets=offsets), changes


def _completed(file: GGUFFile, dialect: _Dialect) -> tuple[GGUFFile, list[str]]:
    """Returns the file with the values that Ollama assumes, and a note of each."""
    prefix = f"{file.architecture}."
    stated = {key.removeprefix(prefix): value for key, value in file.metadata.items()}
    assumed = dialect.settings(stated, file)
    if dialect.pretokenizer and stated.get(PRETOKENIZER_KEY) in (None, "", "default"):
        assumed[PRETOKENIZER_KEY] = dialect.pretokenizer
    fields, changes = {}, []
    for key, value in assumed.items():
        if value != stated.get(key):
            name = key if key.startswith("tokenizer.") else prefix + key
            fields[name] = typed(value)
            is_long = isinstance(value, list) and name.startswith("tokenizer.")
            changes.append(f"{name} cut to the embedding's rows" if is_long else f"{name} = {value}")
    return file.edited(fields), changes


def _gemma3(stated: Mapping[str, Any], file: GGUFFile) -> KeyValues:
    usual: KeyValues = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6, "rope.freq_base_swa": 1e4}
    if type(context := stated.get("context_length")) is int and context >= _GEMMA3_LONG_CONTEXT:
        usual |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    assumed = {key: value for key, value in usual.items() if key not in stated}
    # Ollama lists the token that stands for an image, though the embedding has no row for it.
    if embedding := file.tensors.get("token_embd.weight"):
        for key in map(key_of, ("tokens", "scores", "token_types")):
            if isinstance(listed := stated.get(key), list) and len(listed) > embedding.row_count:
                assumed[key] = listed[: embedding.row_count]
    return assumed


def _gemma4(stated: Mapping[str, Any], _: GGUFFile) -> KeyValues:
    has_merges = stated.get(key_of("kind")) == SENTENCEPIECE and key_of("merges") in stated
    return {key_of("kind"): GEMMA4_BPE} if has_merges else {}


def _gpt_oss(stated: Mapping[str, Any], file: GGUFFile) -> KeyValues:
    usual = {"rope.scaling.type": "yarn"} | _height("expert_feed_forward_length", file, "blk.0.ffn_gate_exps.weight")
    return {key: value for key, value in usual.items() if key not in stated}


def _lfm2(_: Mapping[str, Any], file: GGUFFile) -> KeyValues:
    return _height("feed_forward_length", file, "blk.0.ffn_gate.weight")


def _qwen35(stated: Mapping[str, Any], _: GGUFFile) -> KeyValues:
    assumed: KeyValues = {}
    if heads := _counts(stated.get("attention.head_count_kv")):
        assumed["attention.head_count_kv"] = max(heads)
    if len(sections := _counts(stated.get("rope.dimension_sections"))) == 3:
        assumed["rope.dimension_sections"] = [*sections, 0]
    return assumed


def _glm4_flash(stated: Mapping[str, Any], _: GGUFFile) -> KeyValues:
    """Ollama states the sizes of a head where llama.cpp wants those of the latent vector."""
    sizes = [stated.get(key) for key in ("attention.key_length", "attention.kv_lora_rank", "rope.dimension_count")]
    if not _counts(sizes):
        return {}
    head, latent, rotated = _counts(sizes)
    return {
        "attention.head_count_kv": 1,
        "attention.key_length": latent + rotated,
        "attention.value_length": latent,
        "attention.key_length_mla": head,
        "attention.value_length_mla": head,
    }


def _height(key: str, file: GGUFFile, matrix: str) -> KeyValues:
    """Returns the key with the number of the matrix's rows as its value."""
    tensor = file.tensors.get(matrix)
    return {key: tensor.shape[-2]} if tensor and len(tensor.shape) > 1 else {}


def _counts(value: object) -> list[int]:
    """Returns the value if it is a list of counts, and otherwise an empty list."""
    is_valid = isinstance(value, list) and all(type(each) is int and 0 <= each < 2**30 for each in value)
    return value if isinstance(value, list) and is_valid else []


_DIALECTS = {
    "gemma3": _Dialect(
        keys={"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}, settings=_gemma3
    ),
    "gemma4": _Dialect(tensors={r"ffn_gate_inp\.per_expert_scale$": "ffn_down_exps.scale"}, settings=_gemma4),
    "glm4moelite": _Dialect(architecture="deepseek2", pretokenizer="glm4", settings=_glm4_flash),
    "gptoss": _Dialect(
        architecture="gpt-oss",
        tensors={r"attn_out\.": "attn_output.", "attn_sinks$": "attn_sinks.weight", "ffn_norm": "post_attention_norm"},
        pretokenizer="gpt-4o",
        settings=_gpt_oss,
    ),
    "lfm2": _Dialect(tensors={"^output_norm": "token_embd_norm"}, pretokenizer="lfm2", settings=_lfm2),
    "mistral3": _Dialect(
        keys={
            "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
            "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
            "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
            "rope.scaling_beta": "attention.temperature_scale",
        },
        pretokenizer="tekken",
    ),
    "nemotron_h_moe": _Dialect(tensors={"ffn_latent_in": "ffn_latent_down", "ffn_latent_out": "ffn_latent_up"}),
    "olmo3": _Dialect(architecture="olmo2"),
    **dict.fromkeys(
        ("qwen35", "qwen35moe", "qwen3next"), _Dialect(tensors={"ssm_dt$": "ssm_dt.bias"}, settings=_qwen35)
    ),
}
