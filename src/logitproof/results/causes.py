"""Every cause that a finding can have, and what to do about it in a file and in an engine."""

import json
from collections.abc import Mapping

_AGAIN = "Convert again, or mend this file with `logitproof repair`."
_KEY = "Convert again, or set {} to the source's value."
_ENGINE_ONLY = "GGUF cannot record this for the architecture, so no file of it computes this model."
_TOKENIZER = "Convert again from the source's tokenizer files, with a current converter."
_SEND_IDS = "No GGUF can change this. Where it matters, tokenize with the source's tokenizer and send token ids."

CAUSES: dict[str, tuple[str, str | None]] = {
    "rope_pairing": (
        _AGAIN,
        "GGUF's llama architecture rotates neighbouring rows, and the others rotate a head's two halves. "
        "If only the trace is in GGUF's row order, declare that in it.",
    ),
    "rope_base": (
        _KEY.format("rope.freq_base or rope.freq_base_swa"),
        "Read rope.freq_base from the file. Blocks with a sliding window may have a base of their own.",
    ),
    "rope_scaling": (
        "Convert again, keeping the rope.scaling keys and the tensors of RoPE factors.",
        "Apply the file's rope.scaling keys and RoPE factors. LongRoPE's table depends on the prompt's length.",
    ),
    "rotary_dim": (
        _KEY.format("rope.dimension_count"),
        "Rotate only the first rope.dimension_count elements of a head.",
    ),
    "position_offset": (_ENGINE_ONLY, "Give Q and K the same position, and count on across chunks."),
    "norm_epsilon": (_KEY.format("attention.layer_norm_rms_epsilon"), "Use the file's epsilon in every norm."),
    "norm_offset": (_AGAIN, "Use a GGUF's norm weights as they are: Gemma's 1 is already added."),
    "attention_scale": (
        _KEY.format("attention.scale"),
        "Scale by the model's own factor, usually 1 / sqrt(head size).",
    ),
    "causal_mask": ("Convert again, or remove attention.causal.", "Mask every key that is later than the query."),
    "sliding_window": (
        "Convert again, or keep prompts shorter than the window.",
        "In local blocks, mask keys that are a window or more behind. Until then, keep prompts within the window.",
    ),
    "gqa_mapping": (_KEY.format("the head counts"), "Let query head h read key head h * kv_heads // heads."),
    "kv_swap": (_AGAIN, "Check which buffer K and V are each written to."),
    "softcap": (_KEY.format("the softcapping key"), "Apply cap * tanh(x / cap) with the file's caps, before the mask."),
    "activation": (_ENGINE_ONLY, "Use the model's own activation function."),
    "output_head": (_AGAIN, "Use output.weight for the logits where the file has it, and token_embd.weight otherwise."),
    "expert_order": ("Convert again, stacking the experts by number.", "Index the experts by number."),
    "router": (_KEY.format("the expert keys"), "Use the model's gating function, top k and normalization."),
    "transposed": (_AGAIN, "A matrix is stored with one row for each output."),
    "tensor_swapped": (_AGAIN, "Check the mapping from tensor names to weights."),
    "tensor_scaled": (_AGAIN, "Look for a scale that is lost or applied twice."),
    "tensor_missing": (_AGAIN, "Load and apply every tensor in the file."),
    "tensor_corrupt": ("Download the file again, or else convert again.", "Check how those rows are read and decoded."),
    "zeroed": (_AGAIN, "Check that the weights of that step are loaded, and that its kernel writes every row."),
    "fused_layout": (_AGAIN, "Check whether the parts of the fused tensor alternate or follow one another."),
    "nonfinite": (
        "Check the source and any importance matrix for NaN, and convert again.",
        "Look for a damaged weight, a division by zero or memory that was never written.",
    ),
    "overflow": (_ENGINE_ONLY, "Keep that step and its cache in float32 or bfloat16."),
    "block_layout": (
        "Quantize again with llama.cpp's own quantizer, or with `logitproof convert`.",
        "Unpack each block's values in ggml's order.",
    ),
    "cache_state": (
        _ENGINE_ONLY,
        "Carry all keys and values, the end of each convolution's input and each recurrent state into the next call.",
    ),
    "rope_precision": (_ENGINE_ONLY, "Compute RoPE's angles in float32, and round only their sines and cosines."),
    "wrong_model": (
        _ENGINE_ONLY,
        "Start the server on this file and with no adapter, or verify the file that it serves.",
    ),
    "pretokenizer": (_KEY.format("tokenizer.ggml.pre"), _SEND_IDS),
    "special_token": (_TOKENIZER, _SEND_IDS),
    "vocabulary": (_TOKENIZER, _SEND_IDS),
    "normalization": ("No GGUF can change this. Normalize text as the source does before it is sent.", None),
    "bos": (_KEY.format("tokenizer.ggml.add_bos_token and bos_token_id"), _SEND_IDS),
    "eos": (_KEY.format("tokenizer.ggml.eos_token_id"), "No GGUF can change this. Stop at those tokens in the caller."),
    "chat_template": ("Convert again, or copy the source's template into tokenizer.chat_template.", None),
    "pooling": (
        _KEY.format("pooling_type"),
        "No GGUF can record this pooling. Pool the tokens' vectors in the caller.",
    ),
    "sampling": ("Convert again, or give the general.sampling keys the source's values.", None),
    "context_length": (_KEY.format("context_length"), None),
    "metadata": (_AGAIN, "Use a build of llama.cpp that loads this variant of the architecture."),
    "unknown": (
        "Check that the source is the revision that the file was made from, and convert again.",
        "Compare that step with what `logitproof trace` writes. A trace with more taps of that block narrows it down.",
    ),
}


def remedy(blame: str, cause: str) -> str:
    for_file, for_engine = CAUSES[cause]
    return for_engine or for_file if blame == "engine" else for_file


def key_remedy(changes: Mapping[str, object]) -> str:
    """Says which GGUF keys to change. A value of None removes its key."""
    return " ".join(
        f"Remove {key}." if value is None else f"Set {key} to {json.dumps(value, ensure_ascii=False)}."
        for key, value in changes.items()
    )
