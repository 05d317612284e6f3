"""A small tokenizer of BERT's kind, for generated checkpoints."""

import json
from collections import Counter
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from logitproof.engines.probes import DEFAULT_PROBES, TOKENIZER_PROBES
from logitproof.formats.prompts import read_prompts

_SIZE = 504
# None has the id that llama.cpp assumes where a file names none, so a lost key shows.
_SPECIAL = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "pad", "cls", "sep", "mask")}


def write_wordpiece(folder: Path, lowercase: bool = True) -> None:
    normalizer, splitter = normalizers.BertNormalizer(lowercase=lowercase), pre_tokenizers.BertPreTokenizer()
    texts = [each.text for path in (DEFAULT_PROBES, TOKENIZER_PROBES) for each in read_prompts(path) if each.text]
    words = [word for text in texts for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text))]
    # The library's trainer gives other ids on each run, so the pieces are counted here.
    letters = sorted({letter for word in words for letter in word if letter.isascii()})
    counts = Counter(piece for word in words for piece in (word, word[0], *(f"##{word[-n:]}" for n in (1, 2))))
    pieces = [*_SPECIAL.values(), *letters, *(f"##{each}" for each in letters if each.isalnum())]
    pieces = list(dict.fromkeys(pieces + [piece for piece, _ in counts.most_common()]))[:_SIZE]
    ids = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, splitter, decoders.WordPiece()
    tokenizer.add_special_tokens(list(_SPECIAL.values()))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(each, ids[each]) for each in ("[CLS]", "[SEP]")],
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "BertTokenizer", "do_lower_case": lowercase, **_SPECIAL}
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")
