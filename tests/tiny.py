"""Small generated checkpoints, and ways to change a GGUF. Checkpoints are written without the code under test."""

import json
import re
import shutil
import socket
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from logitproof.contract.pairs.sources import CONFIGS
from logitproof.engines.llamacpp.quantizer import Quantizer
from logitproof.engines.llamacpp.requests import Quantization
from logitproof.engines.probes import tokenizer_probes
from logitproof.families import MODEL_TYPES
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.gguf_writer import PendingTensor, typed, write_gguf
from logitproof.publish.convert import file_type

LOGITPROOF = Path(sys.executable).with_name("logitproof")
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "tie_word_embeddings": False,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
VARIANTS = {
    "grouped": {},
    "tied": {"tie_word_embeddings": True},
    "one key head": {"num_key_value_heads": 1},
    "ungrouped": {"num_key_value_heads": 4},
    "nine to three": {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3},
    "wide heads": {"head_dim": 32},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3 rope": {"rope_scaling": LLAMA3_ROPE},
}
SOUND_PAIRS = [name for name in CONFIGS if name not in ("phi3-window", "gptneox-base", "gpt-oss-yarn", "qwen4-groups")]
DECODER_TYPES = [each for each in MODEL_TYPES if not each.endswith("bert")]
TOKEN_IDS = np.random.default_rng(1).integers(3, 300, 24).tolist()


def make_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    # Trained without splitting digits, so that another pre-tokenizer gives other ids.
    tokenizer.pre_tokenizer = byte_level
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<note>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    text = "the tide ledger and the other ferry are in the harbour    before winter  22 333 4444\n\n\n"
    tokenizer.train_from_iterator([text] * 4, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level])
    return tokenizer


def write_gemma4_tokenizer(folder):
    """It has 512 tokens: special ones, bytes, and pieces that mark their spaces and are joined by merges."""
    named = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk", "mask")}
    others = ["<|turn>", "<turn|>", "<|channel>", "<channel|>"]
    special, spaces = [*named.values(), *others], normalizers.Replace(" ", "▁")
    trained = Tokenizer(models.BPE())
    trained.normalizer = spaces
    reserved = [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=512, special_tokens=reserved, show_progress=False)
    texts = [each.text.encode("ascii", "ignore").decode() for each in tokenizer_probes() if each.text]
    trained.train_from_iterator([line for text in texts for line in text.splitlines()], trainer)
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    tokenizer = Tokenizer(models.BPE(trained.get_vocab(), merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = spaces
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "GemmaTokenizer", "extra_special_tokens": others, **named}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def make_weights(config, seed):
    width, ffn, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head = config.get("head_dim", width // heads)
    query, key = heads * head, config["num_key_value_heads"] * head
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    products = {
        "self_attn.q_proj": (query, width),
        "self_attn.k_proj": (key, width),
        "self_attn.v_proj": (key, width),
        "self_attn.o_proj": (width, query),
        "mlp.gate_proj": (ffn, width),
        "mlp.up_proj": (ffn, width),
        "mlp.down_proj": (width, ffn),
    }
    for layer in range(config["num_hidden_layers"]):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"model.layers.{layer}.{norm}.weight"] = (width,)
        for name, shape in products.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    random = np.random.default_rng(seed)
    return {name: torch.tensor(random.normal("norm" in name, 0.1, shape)) for name, shape in shapes.items()}


def write_checkpoint(folder, seed=0, dtype=torch.bfloat16, shards=1, tokenizer=True, change=None, **overrides):
    folder.mkdir(parents=True)
    config = CONFIG | overrides
    (folder / "config.json").write_text(json.dumps(config))
    weights = make_weights(config, seed)
    if change:
        change(weights)
    names = [f"model-{index + 1:05d}-of-{shards:05d}.safetensors" for index in range(shards)]
    homes = {name: names[index % shards] if shards > 1 else "model.safetensors" for index, name in enumerate(weights)}
    for file in set(homes.values()):
        held = {name: weights[name].to(dtype) for name, home in homes.items() if home == file}
        safetensors.torch.save_file(held, folder / file, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    if tokenizer:
        make_tokenizer().save(str(folder / "tokenizer.json"))
        named = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
        (folder / "tokenizer_config.json").write_text(json.dumps(named))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite_gguf(path, out, keys=None, tensors=None):
    """A value of None removes a key or a tensor; a function maps the old value, in GGUF's row order, to the new."""
    file = read_gguf(path)
    fields = dict(file.fields)
    for key, value in (keys or {}).items():
        if value is None:
            del fields[key]
        elif isinstance(value, gguf.GGUFValue):
            fields[key] = value
        else:
            fields[key] = typed(value(fields[key].value) if callable(value) else value)
    pending = {name: PendingTensor(name, each.type, each.shape, each.raw) for name, each in file.tensors.items()}
    for name, value in (tensors or {}).items():
        old = file.tensors.get(name)
        if value is None:
            del pending[name]
            continue
        values = np.asarray(value(old.rows().reshape(old.shape).copy()) if callable(value) else value, np.float32)
        kind = gguf.GGMLQuantizationType[old.type if old else "F32"]
        pending[name] = PendingTensor(name, kind.name, values.shape, gguf.quantize(values, kind).copy)
    write_gguf(out, fields, list(pending.values()))
    return out


def split_gguf(path, out):
    """Writes a tiny model as two shards, with the owner's writer."""
    writer = gguf.GGUFWriter(out, "llama", split_max_tensors=11)
    file = read_gguf(path)
    for key, field in list(file.fields.items())[1:]:
        writer.add_key_value(key, field.value, field.type, field.sub_type)
    for name, tensor in file.tensors.items():
        writer.add_tensor(
            name, tensor.raw().reshape(*tensor.shape[:-1], -1), raw_dtype=gguf.GGMLQuantizationType[tensor.type]
        )
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


def quantized(path, out, type_name, importance=None):
    with Quantizer() as quantizer:
        quantizer.write(Quantization(path, out, file_type(type_name), importance or {}))
    return out


def assigned(index, value):
    """For `rewrite_gguf`: sets part of a tensor or of a list."""

    def change(values):
        values = values.copy()
        values[index] = value
        return values

    return change


def write_jsonl(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def places(result):
    return [(found.blame, found.cause, found.tap) for found in result.findings]


def warned(result):
    return [(found.blame, found.cause) for found in result.warnings]


def keys_of(remedy):
    """For `rewrite_gguf`: the changes that a remedy asks for, read from its words as a user would."""
    sentences = re.findall(r"(?:Set (\S+) to (.+?)|Remove (\S+))\.(?: |$)", remedy)
    assert sentences, remedy
    return {key or removed: json.loads(value) if key else None for key, value, removed in sentences}


def change_tokenizer(folder, *added, **parts):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(added))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def as_architecture(path, out, architecture, **more):
    """The same tensors and settings under another architecture's name."""
    old = {key: value for key, value in read_gguf(path).metadata.items() if key.startswith("llama.")}
    keys = {key.removeprefix("llama."): value for key, value in old.items()} | more
    renamed = dict.fromkeys(old) | {f"{architecture}.{key}": value for key, value in keys.items()}
    return rewrite_gguf(path, out, renamed | {"general.architecture": architecture})


def woven(blocks, type_name):
    """Packs `[rows, blocks, 18]` bytes of Q4_0 or IQ4_NL as the retired type of this name did."""
    rows, run = (int(number) for number in type_name.split("_")[-2:])
    flip, packed = 0x88 * type_name.startswith("Q4_0"), []
    for first in range(0, len(blocks), rows):
        for group in blocks[first : first + rows].swapaxes(0, 1):
            packed += [block[:2] for block in group]
            packed += [block[at : at + run] ^ flip for at in range(2, 18, run) for block in group]
    return np.concatenate(packed)


def quick_only(cases, *quick):
    """For `parametrize`: leaves these cases in the quick tier, and puts all others in the slow one."""
    assert all(each in cases for each in quick)
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=() if case in quick else pytest.mark.slow)
        for case in cases
    ]


def needs_program(name):
    return pytest.mark.skipif(not shutil.which(name), reason=f"{name} is not on the PATH")


def leave_room(disk, room):
    (disk / "filler").write_bytes(b"")
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - room))
