"""Faults planted in the vocabulary, the chat template and the sampling of a model that generates text."""

from gguf import TokenType

from logitproof.contract.planting.checkpoints import END_OF_TURN, SPARE_CONTROL
from logitproof.contract.planting.draft import NOWHERE, Draft, FilePlanter
from logitproof.contract.planting.registry import Planters
from logitproof.families.tiny import VOCABULARY

plants = Planters[FilePlanter]()


@plants("pretokenizer")
def another_splitting(draft: Draft) -> int:
    if draft.get("tokenizer.ggml.merges"):
        draft.set("tokenizer.ggml.pre", draft.random.choice([None, "llama-bpe", "gpt-2", "qwen2"]))
    else:
        draft.set("tokenizer.ggml.add_space_prefix", False)
    return NOWHERE


def _retyped(draft: Draft, kind: TokenType, text: str) -> int:
    tokens, types = (list(draft.get(f"tokenizer.ggml.{key}")) for key in ("tokens", "token_type"))
    token = tokens.index(SPARE_CONTROL)
    tokens[token], types[token] = text.format(token), int(kind)
    draft.set("tokenizer.ggml.tokens", tokens)
    draft.set("tokenizer.ggml.token_type", types)
    return NOWHERE


@plants("special_token")
def a_control_token_typed_as_normal(draft: Draft) -> int:
    return _retyped(draft, TokenType.NORMAL, SPARE_CONTROL)


@plants("vocabulary")
def an_added_token_replaced_by_padding(draft: Draft) -> int:
    return _retyped(draft, TokenType.UNUSED, "[PAD{}]")


@plants("vocabulary")
def a_merge_lost(draft: Draft) -> int:
    if merges := list(draft.get("tokenizer.ggml.merges") or ()):
        merges.pop(draft.random.randrange(len(merges)))
        draft.set("tokenizer.ggml.merges", merges)
    else:
        draft.set("tokenizer.ggml.scores", [-1000.0] * VOCABULARY)
    return NOWHERE


@plants("normalization")
def a_source_that_normalizes(draft: Draft) -> int | None:
    if not draft.get("tokenizer.ggml.merges"):
        return None
    draft.edit_source("tokenizer.json", normalizer={"type": draft.random.choice(["NFC", "NFKC", "Lowercase"])})
    draft.blame, draft.is_warning = "engine", True
    return NOWHERE


@plants("bos")
def bos_added_or_lost(draft: Draft) -> int:
    draft.set("tokenizer.ggml.add_bos_token", not draft.get("tokenizer.ggml.add_bos_token"))
    return NOWHERE


@plants("bos")
def bos_in_the_template_too(draft: Draft) -> int:
    draft.set("tokenizer.chat_template", "{{ bos_token }}" + draft.get("tokenizer.chat_template"))
    return NOWHERE


@plants("eos")
def another_end_of_turn(draft: Draft) -> int:
    draft.set("tokenizer.ggml.eos_token_id", draft.get("tokenizer.ggml.tokens").index(SPARE_CONTROL))
    return NOWHERE


@plants("eos")
def a_second_stop_token_lost(draft: Draft) -> int:
    stops = [draft.get("tokenizer.ggml.tokens").index(text) for text in (END_OF_TURN, SPARE_CONTROL)]
    draft.write_to_source("generation_config.json", {"eos_token_id": stops})
    return NOWHERE


@plants("chat_template")
def a_part_of_the_template_lost(draft: Draft) -> int:
    part = draft.random.choice(
        [
            "{% if tools %}{{ tools | tojson }}{% endif %}",
            "{% for m in messages if m.tool_calls %}{{ m.tool_calls[0].function.name }}{% endfor %}",
            "{% for m in messages if m.reasoning_content %}{{ m.reasoning_content }}{% endfor %}",
            "{% if enable_thinking is false %}/no_think{% endif %}",
        ]
    )
    draft.edit_source("tokenizer_config.json", chat_template=part + draft.get("tokenizer.chat_template"))
    return NOWHERE


@plants("chat_template")
def a_newline_lost(draft: Draft) -> int:
    draft.set("tokenizer.chat_template", draft.get("tokenizer.chat_template").replace("<|im_end|>\n", "<|im_end|>"))
    return NOWHERE


@plants("sampling")
def a_temperature_of_its_own(draft: Draft) -> int:
    draft.keys["general.sampling.temp"] = draft.random.choice([0.125, 5.0])
    draft.is_warning = True
    return NOWHERE
