"""Runs the converter in the first argument's folder on every checkpoint that follows."""

import importlib
import json
import sys
from pathlib import Path
from typing import Any


def main(converter: str, *checkpoints: str) -> None:
    sys.path[:0] = [converter, str(Path(converter, "gguf-py"))]
    script = importlib.import_module("convert_hf_to_gguf")
    base = importlib.import_module("conversion.base")
    # The converter knows only published vocabularies, by their hashes, so it is told what kind ours is.
    base.TextModel.get_vocab_base_pre = lambda self, tokenizer: "smollm"
    # It would have transformers read the config, and version 5 renames and adds keys that it goes by.
    base.ModelBase.load_hparams = staticmethod(lambda folder, *_, **__: _config(folder))
    names = base.gguf.TensorNameMap
    usual_names = dict(names.block_mappings_cfg)
    for checkpoint in checkpoints:
        # The converter would keep one architecture's own tensor names for the next.
        names.block_mappings_cfg = dict(usual_names)
        family = script.get_model_class(_config(checkpoint)["architectures"][0])
        if _is_byte_level(Path(checkpoint)):
            family.set_vocab = family._set_vocab_gpt2
        # llama.cpp tokenizes differently if a model's name contains "phi3".
        sys.argv[1:] = [checkpoint, "--outfile", f"{checkpoint}.gguf", "--outtype", "f32", "--model-name", "tiny"]
        # The converter looks for a block for multi-token prediction unless told not to, and remembers being told.
        if family.supports_mtp_export:
            family.no_mtp = False
            if not checkpoint.endswith("-mtp"):
                sys.argv.append("--no-mtp")
        script.main()


def _config(checkpoint: str | Path) -> Any:
    return json.loads(Path(checkpoint, "config.json").read_bytes())


def _is_byte_level(checkpoint: Path) -> bool:
    return "ByteLevel" in str(json.loads((checkpoint / "tokenizer.json").read_bytes())["pre_tokenizer"])


if __name__ == "__main__":
    main(*sys.argv[1:])
