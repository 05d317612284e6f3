"""Adapters made and merged by PEFT, and converted by llama.cpp's own script."""

import shutil
import subprocess
import sys
import tarfile
import warnings

import torch
import transformers

from logitproof.contract.pairs.converter import source_package

_CONVERTING = """
import runpy, sys
script, *adapters = sys.argv[1:]
sys.path[:0] = [script, script + "/gguf-py"]
for adapter, base, kind in zip(*[iter(adapters)] * 3):
    sys.argv = ["", adapter, "--base", base, "--outtype", kind, "--outfile", f"{adapter}-{kind}.gguf"]
    runpy.run_path(script + "/convert_lora_to_gguf.py", run_name="__main__")
"""


def _loaded(base, dtype, vocabulary):
    network = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
    if vocabulary:
        network.resize_token_embeddings(vocabulary, mean_resizing=False)
    return network


def write_adapter(folder, base, size=0.02, seed=0, vocabulary=None, **config):
    """Adds noise to all that PEFT would train. `size` is the spread of that noise."""
    import peft

    torch.manual_seed(seed)
    config = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        network = peft.get_peft_model(_loaded(base, torch.float32, vocabulary), peft.LoraConfig(**config))
        for each in network.parameters():
            if each.requires_grad:
                each.add_(size * torch.randn_like(each))
        network.save_pretrained(folder)
    return folder


def merged_by_peft(adapter, base, dtype=torch.float32, vocabulary=None, safe_merge=False, **changes):
    import peft

    config = peft.LoraConfig.from_pretrained(adapter)
    vars(config).update(changes)
    with warnings.catch_warnings(action="ignore"):
        network = peft.PeftModel.from_pretrained(_loaded(base, dtype, vocabulary), adapter, config=config)
        return network.merge_and_unload(safe_merge=safe_merge).eval()


def write_merged(folder, adapter, base, **options):
    merged_by_peft(adapter, base, **options).save_pretrained(folder)
    for path in [*base.glob("tokenizer*"), *base.glob("chat_template*")]:
        shutil.copy(path, folder)
    return folder


def convert_adapters(scratch, *jobs):
    """Each job is an adapter, its base and a type, and gives the file `ADAPTER-TYPE.gguf`."""
    with tarfile.open(source_package()) as archive:
        for member in archive:
            name = member.name.partition("/vendor/llama.cpp/")[2]
            if name.startswith(("convert_lora", "conversion/", "gguf-py/gguf/")) and member.isfile():
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).write_bytes(archive.extractfile(member).read())
    arguments = [str(each) for job in jobs for each in job]
    done = subprocess.run([sys.executable, "-c", _CONVERTING, scratch, *arguments], capture_output=True, text=True)
    assert not done.returncode, done.stderr[-2000:]
