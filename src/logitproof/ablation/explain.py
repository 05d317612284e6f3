"""Lists the components that mattered most to one token, from a sweep's stored results alone."""

import json
from pathlib import Path
from typing import Any

import safetensors.numpy

from logitproof.errors import InputError
from logitproof.formats.files import read_json_object
from logitproof.results.measures import MEASURE_NAMES, SIGNED_MEASURE, measure_of
from logitproof.results.result import CheckResult

POSITIONS, TOKENS = "positions", "tokens"


def explain(folder: Path, swept: CheckResult, prompt: int, position: int | None, top: int) -> CheckResult:
    """Explains the prediction after that position, or after the whole prompt if it is None."""
    if not (folder / f"{POSITIONS}.safetensors").is_file():
        raise InputError("that run is no ablation sweep")
    prompts = json.loads((folder / "prompts.json").read_bytes())
    if prompt >= len(prompts):
        raise InputError(f"there is no prompt {prompt}: the sweep has {len(prompts)}, counted from 0")
    token_ids = prompts[prompt]["token_ids"]
    position = len(token_ids) - 1 if position is None else position
    if position >= len(token_ids):
        raise InputError(f"there is no position {position}: that prompt has {len(token_ids)}, counted from 0")
    at, is_last = sum(len(each["token_ids"]) for each in prompts[:prompt]) + position, position == len(token_ids) - 1
    if swept.details.get("positions") == "last":
        if not is_last:
            raise InputError("that sweep measured only each prompt's last position; sweep with --positions all")
        at = prompt
    stored = safetensors.numpy.load_file(folder / f"{POSITIONS}.safetensors")
    if "kl" not in stored:
        raise InputError("that run swept an encoder, which makes one vector of a whole prompt and predicts no token")
    keys = ["kl", "logit_l2", "flipped", "top_change"]
    column = {name: stored[name][..., at].tolist() for name in (*keys, "top_token", "top_logprob")}
    if is_last and SIGNED_MEASURE in stored:
        keys.append(SIGNED_MEASURE)
        column[SIGNED_MEASURE] = stored[SIGNED_MEASURE][:, prompt].tolist()
    measure = measure_of(keys)
    texts = read_json_object(folder / f"{TOKENS}.json")
    rows: list[dict[str, Any]] = [
        {"name": component["name"], **{key: column[key][number] for key in keys}}
        for number, component in enumerate(each for each in swept.details["components"] if each.get("exact", True))
    ]
    rows.sort(key=lambda row: -abs(row[measure]))
    read, predicted = (
        {"id": each, "text": texts.get(str(each))} for each in (token_ids[position], column["top_token"])
    )
    shown = [repr(each["text"]) if each["text"] else f"token {each['id']}" for each in (read, predicted)]
    listed = [
        (row["name"], f"{row[measure]:.3g}", f"{row['top_change']:+.3g}", "yes" if row["flipped"] else "no")
        for row in rows[:top]
    ]
    return CheckResult(
        headline=f"After {shown[0]} at position {position} of {prompts[prompt]['name']!r}, the model predicts "
        f"{shown[1]} with log-probability {column['top_logprob']:.3g}.",
        table=[("component", MEASURE_NAMES[measure], "change of that log-probability", "flips it"), *listed],
        details={"components": rows[:top], "token": read, "predicted": predicted | {"logprob": column["top_logprob"]}},
    )
