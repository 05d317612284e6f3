"""Runs the converter in the first argument's folder on every checkpoint that follows, and prints why any failed."""

import contextlib
import gc
import importlib
import json
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_all_start_methods, get_context
from pathlib import Path
from typing import Any


@cache
def _load(converter: str) -> None:
    sys.path[:0] = [converter, str(Path(converter, "gguf-py"))]
    importlib.import_module("convert_hf_to_gguf")
    importlib.import_module("conversion").load_all_models()
    base: Any = importlib.import_module("conversion.base")
    # The converter knows only published vocabularies, by their hashes, so it is told what kind ours is.
    base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "smollm"
    # transformers 5 renames and adds keys that the converter goes by. Without it, the converter reads config.json.
    base.AutoConfig = None
    # Loading these takes seconds, so it is done once for all the processes below.
    for module in ("torch._dynamo", "transformers.modeling_rope_utils", "transformers.models.auto.tokenization_auto"):
        importlib.import_module(module)
    gc.freeze()


def main(converter: str, *checkpoints: str) -> None:
    _load(converter)
    failures, context = {}, get_context("fork" if "fork" in get_all_start_methods() else "spawn")
    for checkpoint in checkpoints:
        # The converter keeps tensor names and options in its classes, so each checkpoint gets a copy of this process.
        with ProcessPoolExecutor(1, context, _load, (converter,)) as process:
            if error := process.submit(_convert, checkpoint).exception():
                failures[checkpoint] = traceback.format_exception_only(error)[0].strip()
                Path(f"{checkpoint}.gguf").unlink(missing_ok=True)
    print(json.dumps(failures))


def _convert(checkpoint: str) -> None:
    script, base, bert = (sys.modules[name] for name in ("convert_hf_to_gguf", "conversion.base", "conversion.bert"))
    config = base.ModelBase.load_hparams(Path(checkpoint), is_mistral_format=False)
    family = script.get_model_class(base.get_model_architecture(config, base.ModelType.TEXT))
    tokenizer = json.loads(Path(checkpoint, "tokenizer.json").read_bytes())
    if "ByteLevel" in str(tokenizer["pre_tokenizer"]):
        family.set_vocab = family._set_vocab_gpt2
    elif tokenizer["model"]["type"] == "WordPiece":
        family.set_vocab = bert.BertModel.set_vocab
    # llama.cpp tokenizes differently if a model's name contains "phi3".
    sys.argv[1:] = [checkpoint, "--outfile", f"{checkpoint}.gguf", "--outtype", "f32", "--model-name", "tiny"]
    # The converter looks for a block for multi-token prediction unless told not to.
    if family.supports_mtp_export and not checkpoint.endswith("-mtp"):
        sys.argv.append("--no-mtp")
    with contextlib.redirect_stdout(sys.stderr):
        script.main()


if __name__ == "__main__":
    main(*sys.argv[1:])
