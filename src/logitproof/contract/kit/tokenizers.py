"""Gives each of the kit's models the kind of tokenizer that its family has, since some engines assume that kind."""

import io
from pathlib import Path
from typing import Any

import sentencepiece
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from logitproof.contract.planting.checkpoints import END_OF_TURN
from logitproof.engines.probes import DEFAULT_PROBES
from logitproof.families.tiny import VOCABULARY
from logitproof.formats.files import read_json_object, to_json, write_json
from logitproof.formats.prompts import read_prompts
from logitproof.model.pretokenizers import PRETOKENIZERS
from logitproof.model.tokenizer import SPACE_MARK

_PRETOKENIZERS = {
    ("qwen3_5", "qwen4"): "qwen35",
    ("qwen",): "qwen2",
    ("gpt_oss", "minimax"): "gpt-4o",
    ("ministral", "nemotron"): "tekken",
    ("deepseek",): "deepseek-v3",
    ("gpt2", "gpt_neox", "olmo"): "gpt-2",
    ("",): "llama-bpe",
}
"""The first entry with a start of the `model_type` names its pre-tokenizer."""
_SPACE, _SPACE_MERGES = "Ġ", ((1, 1), (2, 2), (2, 1), (4, 4), (4, 3), (4, 2), (4, 1))


def adapt_byte_level(folder: Path, model_type: str, pretokenizer: str | None, template: str | None) -> dict[str, int]:
    """Changes how the folder's tokenizer splits text. Returns the config's keys for its special tokens."""
    name = pretokenizer or next(name for starts, name in _PRETOKENIZERS.items() if model_type.startswith(starts))
    tokenizer = _with_runs_of_spaces(read_json_object(folder / "tokenizer.json"))
    bos, eos = tokenizer.token_to_id("<s>"), tokenizer.token_to_id(END_OF_TURN)
    # The generated tokenizer already has SmolLM2's, as its publisher writes it.
    if name != "smollm":
        rule = next(each for each in PRETOKENIZERS if each.name == name)
        tokenizer.pre_tokenizer, tokenizer.model.ignore_merges = rule.built(), rule.whole_words
    if name in ("llama-bpe", "tekken"):
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", bos)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": END_OF_TURN}
    config |= {"chat_template": template} if template else {}
    write_json(folder / "tokenizer_config.json", config | {"add_bos_token": name in ("llama-bpe", "tekken")})
    return {"bos_token_id": bos, "eos_token_id": eos}


def _with_runs_of_spaces(description: dict[str, Any]) -> Any:
    """Gives each short run of spaces a token, as published vocabularies do, so that no tie between merges counts."""
    model = description["model"]
    runs = [[_SPACE * left, _SPACE * right] for left, right in _SPACE_MERGES]
    model["merges"] = runs + [pair for pair in model["merges"] if "".join(pair).strip(_SPACE)]
    for pair in runs:
        model["vocab"].setdefault("".join(pair), len(model["vocab"]))
    return Tokenizer.from_str(to_json(description))


def write_like_gemma(folder: Path) -> dict[str, int]:
    """Writes one vocabulary as both `tokenizer.model` and `tokenizer.json`. Returns the config's keys for it."""
    ids, model = {"pad": 0, "eos": 1, "bos": 2, "unk": 3}, io.BytesIO()
    named = {f"{role}_token": f"<{role}>" for role in (*ids, "mask")}
    special: dict[str, Any] = {f"{role}_id": index for role, index in ids.items()}
    special |= {f"{role}_piece": f"<{role}>" for role in ids}
    texts = (each.text for each in read_prompts(DEFAULT_PROBES) if each.text and each.text.isascii())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in texts for line in text.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        add_dummy_prefix=False,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        control_symbols=["<mask>"],
        num_threads=1,
        minloglevel=2,
        **special,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = {trained.id_to_piece(index): index for index in range(VOCABULARY)}
    # The pieces are in the order of their scores, and SentencePiece makes each of any two parts that it has.
    splits = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = [pair for pair in splits if pieces.keys() >= set(pair)]
    tokenizer = Tokenizer(models.BPE(pieces, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", SPACE_MARK)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", ids["bos"])])
    tokenizer.add_special_tokens(list(named.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "GemmaTokenizer", "add_bos_token": True, **named})
    return {f"{role}_token_id": ids[role] for role in ("pad", "eos", "bos")}
