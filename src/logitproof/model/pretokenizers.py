"""llama.cpp's name for the way a `tokenizer.json` splits text before merging.

Publishers write one rule in many ways, so a rule is recognized by how it splits a sample, not by how it is written.
"""

from dataclasses import dataclass
from functools import cache
from random import Random
from typing import Any

from tokenizers import Regex, pre_tokenizers

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = _LEAD + r"\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS, _DIGITS = r"\p{N}", r"\p{N}{1,3}", r"\p{N}+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_BLOOM = r" ?[^(\s|.,!?…。，、।۔،)]+"
_ASIAN = r"[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_PUNCTUATION = r"[\p{P}$+<=>^~|`]+"
_DEEPSEEK_LLM = (r"[\r\n]", r"\s?[\p{Lu}\p{Ll}\p{Lt}]+", r"\s?[!-/:-~！-／：-～‘-‟\u3000-。]+", r"\s+$", _ASIAN)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_TO_BYTES = "bytes"
"""The step that spells each byte as a letter. It comes last unless a rule places it."""


def _words(number: str, word: str = f"{_SUFFIX}|{_WORD}", signs: str = _SIGNS + r"[\r\n]*") -> str:
    return "|".join((word, number, signs, _SPACES))


def _cased_word(suffix: str, upper: str = _UPPER, lower: str = _LOWER) -> str:
    return f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"


def _cased_words(number: str, suffix: str = "") -> str:
    return _words(number, _cased_word(suffix), _SIGNS + r"[\r\n/]*")


_KIMI_WORD = r"\p{Han}+|" + _cased_word(_SUFFIX + "?", *(rf"[{each}&&[^\p{{Han}}]]" for each in (_UPPER, _LOWER)))


@dataclass(frozen=True)
class Pretokenizer:
    names: str
    """llama.cpp splits alike under all these names, which spaces separate. The first is the usual one."""
    patterns: tuple[str, ...]
    """These are as in the publisher's `tokenizer.json`. llama.cpp only approximates some."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary skips the merges."""

    @property
    def name(self) -> str:
        return self.names.split()[0]

    def built(self) -> Any:
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        steps = self.patterns if _TO_BYTES in self.patterns else (*self.patterns, _TO_BYTES)
        return pre_tokenizers.Sequence(
            [to_bytes if step == _TO_BYTES else pre_tokenizers.Split(Regex(step), "isolated") for step in steps]
        )


PRETOKENIZERS = (
    Pretokenizer(
        "gpt-2 phi-2 mpt olmo jais trillion gigachat a.x-4.0 mellum exaone4 granite-docling modern-bert roberta-bpe "
        "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
        (_GPT2,),
    ),
    Pretokenizer("smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", (_DIGIT, _GPT2)),
    Pretokenizer(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano glm4 glm5",
        (_words(_THREE_DIGITS),),
        whole_words=True,
    ),
    Pretokenizer("smaug-bpe dbrx chatglm-bpe", (_words(_THREE_DIGITS),)),
    Pretokenizer("qwen2 deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2", (_words(_DIGIT),)),
    Pretokenizer(
        "qwen35", (_words(_DIGIT, _SUFFIX + "|" + _LEAD + r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)
    ),
    Pretokenizer("tekken", (_cased_words(_DIGIT),), whole_words=True),
    Pretokenizer("gpt-4o llama4 kanana2 talkie minimax-m2", (_cased_words(_THREE_DIGITS, _SUFFIX + "?"),)),
    Pretokenizer("kimi-k2", (_words(_THREE_DIGITS, _KIMI_WORD),)),
    Pretokenizer("deepseek-v3 hunyuan-dense hy_v4 joyai-llm", _DEEPSEEK_V3),
    Pretokenizer("deepseek-coder", (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, _DIGIT)),
    # Its vocabulary merges no digits, so the two forms give the same ids.
    Pretokenizer("deepseek-llm", (*_DEEPSEEK_LLM, _DIGIT)),
    Pretokenizer("deepseek-llm", (*_DEEPSEEK_LLM, _DIGITS)),
    Pretokenizer("seed-coder", (_words(_DIGIT, signs=_SIGNS),)),
    Pretokenizer("ufakzeka", (_words(_DIGIT, _WORD),)),
    Pretokenizer("minicpm5", (_THREE_DIGITS, _words(_DIGITS)), whole_words=True),
    Pretokenizer("laguna", (r"[^\n]+|\n+", _words(_DIGIT))),
    Pretokenizer("poro-chat bloom gpt3-finnish", (_BLOOM,)),
    Pretokenizer("viking", (_BLOOM, _DIGIT)),
    Pretokenizer("falcon", (_PUNCTUATION, _GPT2, _TO_BYTES, _DIGITS, "[0-9]{3}")),
    Pretokenizer("falcon3", (_PUNCTUATION, _GPT2, _TO_BYTES, _DIGIT)),
)
# Among the names of one rule, those that llama.cpp's converter gives a family, by the start of its `model_type`.
# They also choose defaults, such as that GLM has no BOS.
_FAMILY_NAMES = {
    "glm4": ("glm4",),
    "lfm2": ("lfm2",),
    "granite": ("refact", "dbrx"),
    "olmo": ("olmo", "dbrx"),
    "gpt_neox": ("olmo",),
}

_FRAGMENTS = (
    *("a", "word", "Word", "WORD", "camelCase", "é", "É", "e\u0301", "ж", "Ж", "水", "か", "カ", "한", "ب", "कि"),
    *("'s", "'S", "'ll", "'RE", "'d", "'t", "'m", "'ve", "'", "1", "23", "4567", "٣", "½"),
    *(" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000"),
    *(".", ",", "!?", "(", ")", "/", "_", "-", "+", "$", "|", "`", "<", "。", "，", "…", "“", "€", "🙂"),
)


def is_byte_level_bpe(description: dict[str, Any]) -> bool:
    root = description.get("pre_tokenizer")
    steps = root.get("pretokenizers", [root]) if root else []
    return description["model"].get("type", "BPE") == "BPE" and any(step["type"] == "ByteLevel" for step in steps)


def pretokenizer_name(tokenizer: Any, model_type: str = "") -> str | None:
    pieces = _pieces(tokenizer.pre_tokenizer)
    alike = [each for each in PRETOKENIZERS if _known_pieces(each) == pieces]
    alike.sort(key=lambda each: each.whole_words != tokenizer.model.ignore_merges)
    if not alike:
        return None
    own = (name for family, names in _FAMILY_NAMES.items() if model_type.startswith(family) for name in names)
    return next((name for name in own if name in alike[0].names.split()), alike[0].name)


def split_alike(first: str | None, second: str | None) -> bool:
    return first == second or any({first, second} <= set(each.names.split()) for each in PRETOKENIZERS)


@cache
def splitting_sample() -> str:
    """Returns a text with each kind of character beside each other kind."""
    random = Random(0)
    return "".join(_FRAGMENTS[int(random.random() * len(_FRAGMENTS))] for _ in range(3000))


def _pieces(pretokenizer: Any) -> list[str]:
    return [piece for piece, _ in pretokenizer.pre_tokenize_str(splitting_sample())]


@cache
def _known_pieces(known: Pretokenizer) -> list[str]:
    return _pieces(known.built())
