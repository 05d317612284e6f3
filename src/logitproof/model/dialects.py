"""Reads a GGUF in Ollama's dialect as the text model that Ollama runs, which llama.cpp alone would not load."""

from dataclasses import replace

from gguf import GGUFValue

from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile
from logitproof.formats.gguf_writer import Plain, typed
from logitproof.graph.rope import single

_MEDIA_TENSORS = ("v.", "a.", "mm.")
_MEDIA_KEYS = ("vision", "audio", "mm")
_GEMMA3_EPSILON = "gemma3.attention.layer_norm_rms_epsilon"
_GEMMA3_RENAMED = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
}
_WRITTEN_BY_OLLAMA = {
    *_GEMMA3_RENAMED,
    "gemma3.mm.tokens_per_image",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
}
# Only the sizes with this context have scaled RoPE, and Ollama tells them by it.
_GEMMA3_LONG_CONTEXT = 131072


def as_text_model(file: GGUFFile) -> GGUFFile:
    """The file itself, unless it needs changes. Then `adaptation` lists them."""
    architecture = file.metadata[ARCHITECTURE]
    media = {name: tensor for name, tensor in file.tensors.items() if name.startswith(_MEDIA_TENSORS)}
    if len(media) == len(file.tensors):
        return file
    prefixes = tuple(f"{architecture}.{kind}." for kind in _MEDIA_KEYS)
    fields = {key: field for key, field in file.fields.items() if not key.startswith(prefixes)}
    changes = [f"{len(media)} image or sound tensors left out"] if media else []
    if architecture == "gemma3" and (media or _WRITTEN_BY_OLLAMA & file.fields.keys() or _GEMMA3_EPSILON not in fields):
        changes += _complete_gemma3(fields) + _cut_vocabulary(fields, file)
    tensors = {name: tensor for name, tensor in file.tensors.items() if name not in media}
    return replace(file, fields=fields, tensors=tensors, media_tensors=media, adaptation=", ".join(changes) or None)


def _complete_gemma3(fields: dict[str, GGUFValue]) -> list[str]:
    assumed: dict[str, Plain] = {_GEMMA3_EPSILON: 1e-6, "gemma3.rope.freq_base": 1e6, "gemma3.rope.freq_base_swa": 1e4}
    assumed |= {new: fields.pop(old).value for old, new in _GEMMA3_RENAMED.items() if old in fields}
    context = fields.get("gemma3.context_length")
    if context and type(context.value) is int and context.value >= _GEMMA3_LONG_CONTEXT:
        assumed |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    added = {key: value for key, value in assumed.items() if key not in fields}
    fields |= {key: typed(single(value) if isinstance(value, float) else value) for key, value in added.items()}
    return [f"{key} = {value}" for key, value in added.items()]


def _cut_vocabulary(fields: dict[str, GGUFValue], file: GGUFFile) -> list[str]:
    """Ollama lists the token that stands for an image, though the embedding has no row for it."""
    embedding = file.tensors.get("token_embd.weight")
    changes = []
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"):
        field = fields.get(key)
        if embedding and field and isinstance(field.value, list) and len(field.value) > embedding.row_count:
            fields[key] = replace(field, value=field.value[: embedding.row_count])
            changes = [f"the vocabulary cut to the embedding's {embedding.row_count} rows"]
    return changes
