"""Small random checkpoints of any family. transformers builds and saves them, so none rests on our names."""

import copy
import io
import json
from pathlib import Path
from typing import Any

import sentencepiece
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from logitproof.contract.planting.wordpiece import write_wordpiece
from logitproof.engines.probes import DEFAULT_PROBES, TOKENIZER_PROBES
from logitproof.families import FAMILIES
from logitproof.families.family import Family
from logitproof.families.tiny import VOCABULARY
from logitproof.formats.prompts import read_prompts

END_OF_TURN, SPARE_CONTROL = "<|im_end|>", "<note>"
USUAL_GAIN = 0.8
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WITH_SENTENCEPIECE = ("mistral", "mixtral", "phi3", "gemma2", "gemma3_text")


def write_checkpoint(folder: Path, config: dict[str, Any], seed: int, gain: float = USUAL_GAIN) -> Path:
    """Writes the model that the config's `architectures` names, or else the usual one for its `model_type`.

    Each matrix makes its input about `gain` times as large.
    """
    kind = config["model_type"]
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    network = _build(config)
    generator = torch.Generator().manual_seed(seed)
    buffers = [each for each in network.named_buffers() if each[0].endswith(("_bias", "layer_scalar"))]
    for name, parameter in (*network.named_parameters(), *buffers):
        mean, spread = _distribution(kind, name, parameter.data, gain)
        parameter.data = torch.randn(parameter.shape, generator=generator) * spread + mean
    for name, table in network.named_buffers():
        if name.endswith("tid2eid"):
            table.copy_(
                torch.rand(len(table), network.config.n_routed_experts, generator=generator).topk(table.shape[1])[1]
            )
    transformers.logging.disable_progress_bar()
    network.to(torch.bfloat16).save_pretrained(folder)
    if is_encoder(kind):
        write_wordpiece(folder)
    else:
        write_tokenizer(folder, kind in _WITH_SENTENCEPIECE)
    return folder


def is_encoder(model_type: str) -> bool:
    return model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def _build(config: dict[str, Any]) -> Any:
    family = next((each for each in FAMILIES if each.model_type == config["model_type"]), Family)
    build = (
        transformers.AutoModel if is_encoder(config["model_type"]) else transformers.AutoModelForCausalLM
    ).from_config
    if "architectures" in config:
        build = getattr(transformers, config["architectures"][0])
    elif "vision_config" in family.declarations:
        build, config = transformers.AutoModelForImageTextToText.from_config, with_image_encoder(config)
    # transformers writes into the settings that it is given.
    return build(transformers.AutoConfig.for_model(**copy.deepcopy(config)))


def with_image_encoder(config: dict[str, Any]) -> dict[str, Any]:
    """transformers has an output head for Qwen3-VL's text model only inside the whole model."""
    sizes = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "num_position_embeddings": 4}
    vision = sizes | {"patch_size": 2, "out_hidden_size": config["hidden_size"], "deepstack_visual_indexes": [0]}
    return {"model_type": config["model_type"].removesuffix("_text"), "text_config": config, "vision_config": vision}


def _distribution(model_type: str, name: str, initial: torch.Tensor, gain: float) -> tuple[float, float]:
    """Returns a mean and a spread for a weight, such that losing it or changing it shows."""
    if name.endswith(("A_log", "sinks")):
        return 0.0, 1.0
    if name.endswith("dt_bias"):
        return -1.5, 1.0
    if model_type.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
        # Gemma 4 does not scale its scores, and keeps them small with these gains instead.
        return 0.6, 0.1
    # transformers starts a gain at one, unless the model adds one to it.
    if (initial == 1).all():
        return 1.0, 0.15
    if initial.ndim > 1 and not name.endswith("_bias"):
        # gpt-oss's experts must reach their clamp at times.
        return 0.0, (4 if model_type == "gpt_oss" and "gate_up" in name else gain) / initial.shape[-1] ** 0.5
    return 0.0, 0.15


def write_tokenizer(folder: Path, with_sentencepiece: bool) -> None:
    texts = [each.text for path in (DEFAULT_PROBES, TOKENIZER_PROBES) for each in read_prompts(path) if each.text]
    controls = ["<|im_start|>", END_OF_TURN, SPARE_CONTROL]
    (_write_sentencepiece if with_sentencepiece else _write_bpe)(folder, texts, controls)
    named = {"bos_token": "<s>", "eos_token": END_OF_TURN, "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))


def _write_bpe(folder: Path, texts: list[str], controls: list[str]) -> None:
    tokenizer, byte_level = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8,
        special_tokens=["<s>", *controls],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level])
    tokenizer.save(str(folder / "tokenizer.json"))


def _write_sentencepiece(folder: Path, texts: list[str], controls: list[str]) -> None:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in texts for line in text.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY - 8,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        control_symbols=controls,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
