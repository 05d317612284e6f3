"""A real model's conversion and logits, held against libraries that share none of our reading of its files."""

import json
from itertools import combinations
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors.torch
import transformers

from logitproof.contract.claims import Claims
from logitproof.contract.fixtures import converted
from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import load_probes
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.formats.files import sha256_file
from logitproof.graph.taps import role_of
from logitproof.model.subject import Subject
from logitproof.publish.convert import convert
from logitproof.results.logits import logit_distance
from logitproof.verify.tolerances import forward_profile


def real_candidate_conversion(claims: Claims, subject: Subject, scratch: Path) -> None:
    folder, first, second = subject.model.path, scratch / "first.gguf", scratch / "second.gguf"
    for path in (first, second):
        convert(subject.model, path, "f32")
    claims.require(sha256_file(first) == sha256_file(second), "a second conversion has the same hash")
    claims.result.details["sha256"] = sha256_file(first)

    reader, config = gguf.GGUFReader(first), transformers.AutoConfig.from_pretrained(folder)
    for key, expected in _expected_metadata(folder, config).items():
        claims.require(key in reader.fields and reader.fields[key].contents() == expected, f"{key} is the source's")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in reader.tensors}
    for shard in folder.glob("*.safetensors"):
        for name, values in safetensors.torch.load_file(shard).items():
            rows = values.float().numpy()
            if ".q_proj." in name or ".k_proj." in name:
                # Row i of a head's first half is followed by row i of its second.
                half = config.head_dim // 2
                heads = range(0, len(rows), config.head_dim)
                rows = rows[[head + row + side for head in heads for row in range(half) for side in (0, half)]]
            tensor = stored.pop(names.get_name(name, (".weight", ".bias")) or "", None)
            same = tensor and tensor.tensor_type.name == "F32" and np.array_equal(tensor.data, rows)
            claims.require(same, f"{name} is there under GGUF's name, with its shape and values, as F32")
    claims.require(not stored, "the file has no other tensor")


def _expected_metadata(folder: Path, config: Any) -> dict[str, Any]:
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    merges = json.loads((folder / "tokenizer.json").read_bytes())["model"]["merges"]
    ids, added = range(config.vocab_size), tokenizer.added_tokens_decoder
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.USER_DEFINED}
    return {
        "general.architecture": "llama",
        "general.file_type": gguf.LlamaFileType.ALL_F32,
        "llama.vocab_size": config.vocab_size,
        "llama.block_count": config.num_hidden_layers,
        "llama.context_length": config.max_position_embeddings,
        "llama.embedding_length": config.hidden_size,
        "llama.feed_forward_length": config.intermediate_size,
        "llama.attention.head_count": config.num_attention_heads,
        "llama.attention.head_count_kv": config.num_key_value_heads,
        "llama.attention.key_length": config.head_dim,
        "llama.attention.value_length": config.head_dim,
        "llama.attention.layer_norm_rms_epsilon": np.float32(config.rms_norm_eps),
        "llama.rope.dimension_count": config.head_dim,
        "llama.rope.freq_base": np.float32(config.rope_parameters["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": [
            token or f"[PAD{index}]" for index, token in enumerate(tokenizer.convert_ids_to_tokens(ids))
        ],
        "tokenizer.ggml.token_type": [
            kinds[added[token].special]
            if token in added
            else gguf.TokenType.NORMAL
            if token < len(tokenizer)
            else gguf.TokenType.UNUSED
            for token in ids
        ],
        "tokenizer.ggml.merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.ggml.add_bos_token": tokenizer.encode("a")[0] == tokenizer.bos_token_id,
        **({"tokenizer.chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}),
    }


def real_candidate_logits(claims: Claims, subject: Subject, scratch: Path) -> None:
    profile, source = forward_profile(), subject.model
    file = converted(source, scratch / "model.gguf")
    probes = load_probes(None, file, source, profile.max_tokens)
    metrics = claims.result.metrics
    with LlamaCppBackend(file) as engine:
        backends = (TransformersBackend(source), NumpyBackend(file), engine)
        taps = [tap for tap in engine.taps() if role_of(tap) in ("embed", "resid_post", "final_norm", "logits")]
        for prompt, token_ids in probes.token_ids.items():
            traces = {backend.name: backend.trace(token_ids, taps) for backend in backends}
            for first, second in combinations(traces, 2):
                label, key = f"{second} against {first} on {prompt}", f"{second}_against_{first}.max_logprob_error"
                claims.agree(label, traces[first], traces[second], deep=True)
                error = float(logit_distance(traces[first]["logits"], traces[second]["logits"]).logprob_error.max())
                claims.require(error <= profile.logprob_limit, f"{label}: every log-probability within limits")
                metrics[key] = max(error, metrics.get(key, 0.0))
    claims.result.summary += [f"Ran {probes.described}.", *probes.left_out]
    claims.result.attachments["prompts"] = probes.identities
