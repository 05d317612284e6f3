"""What each release was asked. A later release answers all that an earlier one did, and more."""

import json
from dataclasses import dataclass
from pathlib import Path

_PROMPTS = "--prompts prompts.txt"
_PAIRS = "--positive positive.txt --negative negative.txt"
_STEER = "--vector vector.gguf --prompt 'the tide' --new-tokens 8"
_QUALITY = "--source source --context 16 --chunks 2"


@dataclass(frozen=True, eq=False)
class Release:
    """In a command, a name in braces stands for the id of that stored run."""

    number: int
    commit: str
    causes_module: str
    stored: dict[str, str]
    """The commands whose runs are in its workspace."""
    reading: dict[str, str]
    """These answer from what it stored, so every value must hold."""
    computing: dict[str, str]

    @property
    def folder(self):
        return Path(__file__).with_name(str(self.number))

    def recorded(self, name):
        return json.loads((self.folder / f"{name}.json").read_bytes())


FIRST = Release(
    number=1,
    commit="9960b9c",
    causes_module="logitproof.compare.causes",
    stored={
        "convert": "convert source --out model.gguf --type f16",
        "verify": f"verify model.gguf --source source --engine numpy {_PROMPTS}",
        "withdrawn": f"verify wrong.gguf --source source --engine none {_PROMPTS}",
        "trace": f"trace model.gguf --out trace.safetensors {_PROMPTS}",
        "ablate": f"ablate model.gguf --components layer,attn {_PROMPTS}",
        "steer": f"steer model.gguf {_STEER}",
    },
    reading={
        "runs": "runs",
        "runs by check": "runs --check ablate --limit 1",
        "runs by model": "runs --model model.gguf --family llama --property untied_head",
        "runs by code": "runs --code 9960b9c",
        "diff of verdicts": "diff {verify} {withdrawn}",
        "diff of sweeps": "diff {ablate} result",
        "explain a run": "explain {ablate} --prompt 1 --position 3 --top 4",
        "explain a folder": "explain result --prompt 0 --position 2",
        "import": "import result",
        "invalidate": "invalidate {convert} --reason 'wrong file'",
        "invalidate a selection": "invalidate --check steer --dry-run",
        "replace": "invalidate {withdrawn} --replacement {verify}",
    },
    computing={
        "inspect": "inspect model.gguf",
        "convert": "convert source --out new.gguf --type q8_0 --no-replay",
        "trace": f"trace model.gguf --out new.npz --backend torch {_PROMPTS} --index 1 --tap q --tap logits "
        "--max-tokens 40",
        "verify": f"verify model.gguf --source source {_PROMPTS} --max-tokens 40 --html new.html --no-replay",
        "verify a safetensors trace": "verify model.gguf --engine trace.safetensors",
        "verify an npz trace": "verify model.gguf --engine trace.npz",
        "verify a wrong file": f"verify wrong.gguf --source source --engine none {_PROMPTS} --no-replay",
        "verify a wrong engine": "verify wrong.gguf --engine trace.safetensors",
        "verify too little": f"verify model.gguf --source untokenized --engine none {_PROMPTS}",
        "ablate": f"ablate model.gguf --components head,blk.1.ffn {_PROMPTS} --ablation mean --device cpu --memory 8G "
        "--source source --max-tokens 40 --html new.html",
        "fleet": f"fleet . --no-stores --components ffn {_PROMPTS} --ablation zero --device cpu --memory 8G",
        "calibrate": f"calibrate model.gguf {_PAIRS} --out new.gguf --layer 1 --strength 2 --site ffn_out "
        "--hook ffn_out --mode add --method pca --source source --max-tokens 40 --new-tokens 4 --html new.html",
        "steer a file": f"steer model.gguf {_STEER} --alpha 3 --raw --source source",
        "steer a checkpoint": f"steer source {_STEER} --any-model",
        "init": "init project --model model.gguf --source source",
        "bad input": "inspect prompts.txt",
    },
)

SECOND = Release(
    number=2,
    commit="104f876",
    causes_module="logitproof.results.causes",
    stored=FIRST.stored
    | {
        "allowed": f"verify wrong.gguf --source model.gguf {_PROMPTS} --allow rope_base",
        "repair": "repair wrong.gguf --source source --out repaired.gguf",
        "quantize": "quantize source --out small.gguf --like q4_0 --chunks 1 --recipe recipe.txt "
        "--save-imatrix imatrix.gguf",
        "quality": f"quality model.gguf small.gguf {_QUALITY} --max-kl 1",
        "screen": f"ablate model.gguf --components head,neuron --top 2 {_PROMPTS}",
    },
    reading=FIRST.reading
    | {
        "runs by code": "runs --code 104f876",
        "runs of quality": "runs --check quality",
        "diff of a warning and a finding": "diff {allowed} {withdrawn}",
        "explain a screening": "explain {screen} --prompt 0 --position 2 --top 2",
        "invalidate a file and its measurement": "invalidate {quantize} --reason 'the wrong text'",
    },
    computing=FIRST.computing
    | {
        "inspect a template": "inspect small.gguf --template",
        "verify strictly": f"verify wrong.gguf --source source {_PROMPTS} --allow rope_base --strict --verbose "
        "--device cpu",
        "verify against a parent": f"verify small.gguf --source model.gguf --engine none {_PROMPTS}",
        "allow too little": f"verify model.gguf --source untokenized --engine none {_PROMPTS} --allow inconclusive",
        "quality": f"quality model.gguf small.gguf {_QUALITY} --markdown new.md --html new.html --device cpu",
        "quality over its limit": f"quality wrong.gguf {_QUALITY} --text text.txt --max-kl 1e-9 --weights-only",
        "repair": "repair wrong.gguf --source model.gguf --out new.gguf --imatrix imatrix.gguf --html new.html "
        "--verbose",
        "quantize like a preset": "quantize model.gguf --out new.gguf --like q5_0 --chunks 1 --imatrix imatrix.gguf "
        "--recipe new.txt --memory 8G --device cpu --html new.html --verbose",
        "quantize to a size": "quantize source --out new.gguf --size 40K --text text.txt --chunks 1 "
        "--save-imatrix new-imatrix.gguf",
        "screen": f"ablate model.gguf --components head --top 2 {_PROMPTS}",
        "bad usage": "verify",
    },
)
RELEASES = (FIRST, SECOND)
