"""Compares the tokens at which llama.cpp ends generation with those at which the source does."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from gguf import TokenType

from logitproof.formats.prompts import prompt_from
from logitproof.model.chat import renderable_chats
from logitproof.model.model import ModelFiles
from logitproof.model.vocabulary import FIM_STOP_KEYS, STOP_KEYS, Vocabulary
from logitproof.results.causes import key_remedy
from logitproof.results.findings import Differences, Finding, finding

NO_GENERATION = "Where generation stops, and chat templates: this model only makes embeddings."
_LISTED = 5
_REPLY, _NEXT = "Green", "Another"
_LOOKS_LIKE_A_TOKEN = re.compile(r"\s*(<[^\s<>]+>)")


@dataclass(frozen=True)
class EndOfTurn:
    """What a chat template writes first after the assistant's words."""

    text: str
    token: int | None
    """None where the vocabulary has no such token."""
    before_next_turn: str
    """All that it writes between those words and the user's next ones."""


def only_embeds(file: ModelFiles, source: ModelFiles | None = None) -> bool:
    """Says whether the model never generates or chats. The source decides, so a stray pooling key hides no fault."""
    # llama.cpp computes no logits for any of its BERTs, with or without pooling.
    is_bert = file.gguf is not None and "bert" in file.gguf.architecture
    return is_bert or bool((source or file).pooling)


def compare_stops(
    wanted: Sequence[int], file: Vocabulary, stops: Collection[int], stale: Sequence[int] = ()
) -> Differences:
    """Compares the source's `wanted` stop tokens, EOS first, with those at which llama.cpp `stops` on this file."""
    differences = Differences()
    if not wanted:
        differences.skip("Where generation stops: the source names no such token.")
        return differences
    by_spelling, turn = file.stops_by_spelling(), end_of_turn(file)
    lost = [token for token in wanted if token not in stops]
    # A model writes the marks of fill-in-the-middle only in that task, where they do end its answer.
    by_key = {
        key: token
        for key, token in file.stops_by_key().items()
        if key in STOP_KEYS or file.type_of(token) == TokenType.NORMAL
    }
    extra = sorted(set(by_key.values()).intersection(stops) - {*wanted, *stale, *by_spelling})
    if turn and turn.token in extra and turn.token != file.eos:
        extra.remove(turn.token)
        detail = f"The file also stops at {named_tokens(file, [turn.token])}, which ends a turn in its chat template."
        remedy = f"Add {turn.token} to eos_token_id in the source's generation_config.json."
        differences.warn(finding("file", "eos", detail, remedy=remedy))
    best = file.keys_to_stop_at(wanted)
    has_room = set(wanted) <= {*best.values(), *by_spelling}
    problems = []
    if lost:
        problems.append(f"The source stops at {named_tokens(file, lost)}, and llama.cpp does not.")
    if extra:
        problems.append(f"llama.cpp stops at {named_tokens(file, extra)}, and the source does not.")
    # llama.cpp may stop in the right place by a token's spelling, but other programs know only the key.
    if has_wrong_key := file.eos not in wanted:
        named = "missing" if file.eos is None else named_tokens(file, [file.eos])
        problems.append(
            f"{STOP_KEYS[0]} is {named}, so programs that go by this key never stop at {named_tokens(file, wanted)}."
        )
    changes = {key: best.get(key) for key, token in file.stop_keys.items() if best.get(key) != token}
    changes |= {key: None for key in FIM_STOP_KEYS if by_key.get(key) in extra}
    if changes and (extra or has_wrong_key or (lost and has_room)):
        differences.fail(finding("file", "eos", " ".join(problems), remedy=key_remedy(changes)))
    elif lost:
        differences.fail(finding("engine", "eos", f"{problems[0]} The file's keys cannot make it do so."))
    if unheeded := [token for token in stale if token not in stops]:
        detail = f"llama.cpp does not stop at {named_tokens(file, unheeded)}, which only config.json lists."
        remedy = (
            "If the model writes that token, list it in generation_config.json and convert again. "
            "If it does not, take it out of config.json."
        )
        differences.warn(finding("file", "eos", detail, remedy=remedy))
    if not problems:
        also = sorted(set(stops) - {*wanted, *stale})
        spelled = f" It also stops at {named_tokens(file, also)}." if also else ""
        differences.summary.append(
            f"llama.cpp stops generating at {named_tokens(file, wanted)}, as the source does.{spelled}"
        )
    return differences


def compare_suppressed(wanted: Sequence[int], file: Vocabulary) -> Differences:
    """Compares the tokens that generation must never choose."""
    differences, remedy = Differences(), key_remedy({"tokenizer.ggml.suppress_tokens": list(wanted) or None})
    if extra := sorted(set(file.suppressed) - set(wanted)):
        cause = "eos" if file.stops().intersection(extra) else "special_token"
        detail = f"The file never lets the model write {named_tokens(file, extra[:_LISTED])}, and the source does."
        # A converter may bar special tokens that the model was never trained on.
        matters = cause == "eos" or TokenType.NORMAL in map(file.type_of, extra)
        (differences.fail if matters else differences.warn)(finding("file", cause, detail, remedy=remedy))
    elif lost := sorted(set(wanted) - set(file.suppressed)):
        detail = f"The source never lets the model write {named_tokens(file, lost[:_LISTED])}, and the file does."
        differences.warn(finding("file", "special_token", detail, remedy=remedy))
    return differences


def unusable_special_tokens(vocabulary: Vocabulary) -> Finding | None:
    """Finds a BOS or EOS that is no token, for which llama.cpp silently takes one of its own choice."""
    size, default = len(vocabulary.tokens), vocabulary.stops_by_key().get(STOP_KEYS[0])
    for name, token in (("bos", vocabulary.bos), ("eos", vocabulary.eos)):
        if token is not None and token >= size:
            detail = f"tokenizer.ggml.{name}_token_id is {token}, but the vocabulary has only {size} tokens."
            return finding("file", "metadata", detail)
    if vocabulary.eos is None and default is not None and vocabulary.type_of(default) == TokenType.NORMAL:
        detail = f"The file names no EOS, so llama.cpp stops generating at {named_tokens(vocabulary, [default])}."
        return finding("file", "eos", detail, remedy=f"Convert again, or set {STOP_KEYS[0]} to the model's EOS.")
    return None


def unheeded_end_of_turn(vocabulary: Vocabulary) -> Finding | None:
    """Finds a template's end of turn at which llama.cpp does not stop generating."""
    turn, stops = end_of_turn(vocabulary), vocabulary.stops()
    # Some models are stopped by what follows that mark, such as the opening of the user's turn.
    if turn is None or turn.token in stops or any(vocabulary.text_of(each) in turn.before_next_turn for each in stops):
        return None
    start = f"The chat template ends the assistant's turn with {turn.text!r}"
    if turn.token is None:
        remedy = "Use the chat template that the model was trained with, or convert again."
        return finding("file", "eos", f"{start}, which is no token, so it cannot stop generation.", remedy=remedy)
    key = next((key for key, token in vocabulary.stop_keys.items() if token is None), STOP_KEYS[1])
    detail = f"{start}, token {turn.token}, and llama.cpp does not stop generating there."
    return finding("file", "eos", detail, remedy=key_remedy({key: turn.token}))


def intended_stops(vocabulary: Vocabulary) -> list[int]:
    """Returns the stops that a GGUF means, EOS first: those of its keys, and the one that ends a turn of a chat."""
    listed = [token for key, token in vocabulary.stops_by_key().items() if key in STOP_KEYS]
    if (turn := end_of_turn(vocabulary)) and turn.token in vocabulary.stops() - set(listed):
        listed.append(turn.token)
    return listed


def end_of_turn(vocabulary: Vocabulary) -> EndOfTurn | None:
    """Returns how the template ends the assistant's turn, or None if it leaves that to the model's EOS."""
    turns = [("user", "Name a colour."), ("assistant", _REPLY), ("user", _NEXT)]
    messages = [{"role": role, "content": content} for role, content in turns]
    chats = [prompt_from({"messages": messages[:count]}, "probe") for count in (2, 3)]
    tails = [text.rpartition(_REPLY)[2] for _, text in renderable_chats(vocabulary, chats) if _REPLY in text]
    if len(tails) != len(chats):
        return None
    tail, between = tails[0], tails[1].partition(_NEXT)[0]
    special = {token for token, kind in enumerate(vocabulary.token_types) if kind != TokenType.NORMAL}
    marks = {vocabulary.text_of(token): token for token in special | vocabulary.stops()}
    # The earliest mark counts, and of those the longest.
    if found := [(tail.find(text), -len(text), text) for text in marks if text.strip() and text in tail]:
        return EndOfTurn(min(found)[2], marks[min(found)[2]], between)
    if mark := _LOOKS_LIKE_A_TOKEN.match(tail):
        return EndOfTurn(mark[1], vocabulary.tokens.index(mark[1]) if mark[1] in vocabulary.tokens else None, between)
    return None


def named_tokens(vocabulary: Vocabulary, tokens: Iterable[int]) -> str:
    return ", ".join(f"{vocabulary.text_of(token)!r} ({token})" for token in tokens)
