"""Writes a kit's folder, which appears whole or not at all."""

from collections.abc import Sequence
from pathlib import Path

import safetensors.torch

from logitproof.conformance.kit import (
    INDEX_FILE,
    PROMPTS_FILE,
    KitIndex,
    KitModel,
    chosen_names,
    hash_of,
    path_of,
    tokens_of,
)
from logitproof.conformance.settings import CHECKPOINT, GGUF_TYPES
from logitproof.contract.kit.models import RECIPES, KitRecipe
from logitproof.contract.kit.published import published_config, published_tensors
from logitproof.contract.kit.tokenizers import adapt_byte_level, write_like_gemma
from logitproof.contract.pairs.sources import write_source
from logitproof.contract.planting.checkpoints import is_encoder, with_image_encoder, write_checkpoint
from logitproof.errors import InputError
from logitproof.formats.files import read_json_object, resolved, to_json, write_json
from logitproof.formats.safetensors_reader import SINGLE_FILE
from logitproof.formats.scratch import SCRATCH_PREFIX, scratch_folder
from logitproof.model.model import open_model
from logitproof.model.source_tokenizer import source_tokenizer
from logitproof.progress import progress_bar
from logitproof.publish.convert import write_in_one_type
from logitproof.results.result import CheckResult
from logitproof.verify.engine.coverage import boundaries

_TEXT = (
    "The ferry's log for 2031-07-09 (page 100) says: \"left at 10:20, with 1,200 crates\". It wasn't the clerk's "
    "hand. Marit read the line again, counted the stamps on the quay, and found that the tide had turned an hour "
    "before the bell. Who signs for 300 crates that nobody loaded?"
)
"""It is longer than every window and group, and pre-tokenizers split its digits and signs in different ways."""
_TRACED_TOKENS, _TOKENS_BEYOND = (67, 139), 8
"""A trace's unnamed tensors are found by their axis of tokens, so no size of a model equals these counts."""
_LOGIT_GAIN = 4
"""This sets the best tokens well apart, as in a trained model. A server shows only those, and may round them."""


def write_kit(folder: Path, patterns: Sequence[str] = ()) -> CheckResult:
    """Writes the models whose names match a pattern, or all of them."""
    names, place = chosen_names(sorted(RECIPES), patterns), resolved(folder)
    _require_empty(folder)
    place.mkdir(parents=True, exist_ok=True)
    models = []
    with scratch_folder(place) as scratch, progress_bar("Writing the kit's models", len(names)) as advance:
        (scratch / PROMPTS_FILE).write_text(
            to_json({"name": "the ferry's log", "text": _TEXT}) + "\n", encoding="utf-8"
        )
        for name in names:
            models.append(_write_model(scratch, name, RECIPES[name]))
            advance(1)
        write_json(scratch / INDEX_FILE, KitIndex(models=models).model_dump())
        size = sum(path.stat().st_size for path in scratch.rglob("*") if path.is_file())
        _require_empty(folder)
        # The index comes last, so it marks a whole kit.
        for path in sorted(scratch.iterdir(), key=lambda path: path.name == INDEX_FILE):
            path.rename(place / path.name)
    return CheckResult(
        headline=f"wrote a kit of {len(models)} {'model' if len(models) == 1 else 'models'}, {size / 1e6:,.0f} MB",
        table=[("model", "model_type", "shows"), *((each.name, each.model_type, each.shows) for each in models)],
        summary=[f"Each is a checkpoint, and a GGUF in {', '.join(GGUF_TYPES)}. `logitproof conform` runs them."],
        metrics={"bytes": size},
        details={"models": [each.model_dump() | _files_of(folder, each.name) for each in models]},
    )


def _require_empty(folder: Path) -> None:
    place = resolved(folder)
    if place.exists() and (not place.is_dir() or any(not x.name.startswith(SCRATCH_PREFIX) for x in place.iterdir())):
        raise InputError(f"{folder} is not an empty folder, and nothing is overwritten; name a new one")


def _files_of(folder: Path, name: str) -> dict[str, object]:
    return {
        CHECKPOINT: str(path_of(folder, name, CHECKPOINT)),
        "gguf": {each: str(path_of(folder, name, each)) for each in GGUF_TYPES},
        "tokens": str(tokens_of(folder, name)),
    }


def _write_model(folder: Path, name: str, recipe: KitRecipe) -> KitModel:
    _write_checkpoint(checkpoint := path_of(folder, name, CHECKPOINT), recipe)
    model = open_model(checkpoint)
    for type_name in GGUF_TYPES:
        write_in_one_type(model, path_of(folder, name, type_name), type_name)
    tokenizer = source_tokenizer(model)
    assert tokenizer
    last = max((each.position for each in boundaries(model)), default=0)
    count = next(each for each in _TRACED_TOKENS if each > last + _TOKENS_BEYOND)
    tokens_of(folder, name).write_text(
        to_json(tokenizer.encode(_TEXT, add_special=True)[:count]) + "\n", encoding="utf-8"
    )
    return KitModel(
        name=name,
        model_type=recipe.config["model_type"],
        architecture=model.family.architecture,
        shows=recipe.shows,
        sha256=hash_of(folder, name),
    )


def _write_checkpoint(folder: Path, recipe: KitRecipe) -> None:
    model_type = recipe.config["model_type"]
    whole = recipe.whole_model and with_image_encoder(recipe.config) | {"architectures": [recipe.whole_model]}
    if model_type == "deepseek_v4":
        # `write_source` packs its experts for llama.cpp's converter, and transformers then does not load them.
        write_checkpoint(folder, recipe.config, seed=0)
    else:
        write_source(folder, whole or recipe.config)
    _rewrite_weights(folder, model_type)
    config = read_json_object(folder / "config.json") | {"dtype": "float32"}
    if not is_encoder(model_type):
        if model_type.startswith("gemma"):
            special = write_like_gemma(folder)
        else:
            special = adapt_byte_level(folder, model_type, recipe.pretokenizer, recipe.template)
        config.get("text_config", config).update(special)
        write_json(folder / "generation_config.json", special)
    write_json(folder / "config.json", published_config(config, recipe.config) if recipe.has_older_keys else config)


def _rewrite_weights(folder: Path, model_type: str) -> None:
    """Stores the weights as float32, in which many engines then compute, so that their rounding hides nothing."""
    model, path = open_model(folder), folder / SINGLE_FILE
    tensors = {name: x.float() if x.is_floating_point() else x for name, x in safetensors.torch.load_file(path).items()}
    # The head may be tied to the embedding, so the gain goes into the norm before it.
    if "logits" in model.graph and "final_norm" in model.weights:
        gain, offset = model.weights.lazy["final_norm"].stored.name, model.family.norm_offset
        tensors[gain] = (tensors[gain] + offset) * _LOGIT_GAIN - offset
    safetensors.torch.save_file(
        published_tensors(model_type, tensors), wide := path.with_suffix(".wide"), {"format": "pt"}
    )
    wide.replace(path)
