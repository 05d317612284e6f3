"""llama.cpp's name for the way a `tokenizer.json` splits text before merging."""

from typing import Any

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_TAIL = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

# By the splitting steps, and by whether a word found whole in the vocabulary skips the merges.
_NAMES = {
    (("gpt-2",), False): "gpt-2",
    (("digits", "gpt-2"), False): "smollm",
    ((_CONTRACTIONS + r"\p{N}{1,3}" + _TAIL, "bytes"), True): "llama-bpe",
    ((_CONTRACTIONS + r"\p{N}{1,3}" + _TAIL, "bytes"), False): "smaug-bpe",
    ((_CONTRACTIONS + r"\p{N}" + _TAIL, "bytes"), False): "qwen2",
}


def is_byte_level_bpe(description: dict[str, Any]) -> bool:
    return description["model"].get("type", "BPE") == "BPE" and any(
        step["type"] == "ByteLevel" for step in _steps(description)
    )


def pretokenizer_name(description: dict[str, Any]) -> str | None:
    steps = tuple(_describe(step) for step in _steps(description))
    return _NAMES.get((steps, bool(description["model"].get("ignore_merges"))))


def _steps(description: dict[str, Any]) -> list[dict[str, Any]]:
    root = description.get("pre_tokenizer")
    return list(root.get("pretokenizers", [root])) if root else []


def _describe(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "gpt-2" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": str(pattern)}}:
            return pattern
    return "other"
