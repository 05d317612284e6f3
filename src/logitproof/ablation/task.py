"""The question that a sweep answers: its prompts, what replaces a component, and which predictions count."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from logitproof.ablation.settings import Ablation, Positions
from logitproof.engines.probes import Probes, encode
from logitproof.errors import InputError
from logitproof.formats.prompts import Prompt
from logitproof.graph.graph import Extent
from logitproof.model.model import NativeModel
from logitproof.model.subject import GenericSubject, Subject
from logitproof.model.tokenizer import Tokenizer

_MOST_SHOWN_TOKENS = 40


@dataclass(frozen=True)
class Task:
    prompts: Sequence[Sequence[int]]
    ablation: Ablation = "zero"
    positions: Positions = "all"
    answers: Sequence[tuple[int, int]] = ()
    """The right and the wrong next token of each prompt, or none at all."""
    counterfactuals: Sequence[Sequence[int]] = ()
    """For each prompt, the one of the same length from which `patch` takes its values."""

    @property
    def predictions(self) -> list[int]:
        """Counts the predictions of each prompt that are measured."""
        return [len(prompt) if self.positions == "all" else 1 for prompt in self.prompts]


def read_task(
    subject: Subject | GenericSubject,
    probes: Probes,
    get_tokenizer: Callable[[], Tokenizer | None],
    ablation: Ablation,
    positions: Positions | None,
) -> Task:
    """Tokenizes the records' answers and counterfactuals. With answers, `positions` defaults to the last."""
    records = [each for each in probes.prompts if each.name in probes.token_ids]
    has_answers, patching = any(each.answers for each in records), ablation == "patch"
    is_encoder = isinstance(subject.model, NativeModel) and "logits" not in subject.model.graph
    if is_encoder and (has_answers or positions == "last"):
        raise InputError("an encoder predicts no token, so it takes neither answers nor --positions last")
    if patching and not probes.users_own:
        raise InputError("--ablation patch needs --prompts, with a counterfactual in each record")
    answers, counterfactuals, extent = [], [], subject.model.extent
    tokenizer = get_tokenizer() if any(_has_text(each, patching) for each in records) else None
    for record, identity in zip(records, probes.identities, strict=True):
        try:
            if has_answers:
                answers.append(_answer_ids(record, identity["rendered"], extent, tokenizer))
                identity["answer_id"], identity["wrong_answer_id"] = answers[-1]
            if patching:
                counterfactuals.append(_counterfactual_ids(record, identity["token_ids"], extent, tokenizer))
                identity["counterfactual_ids"] = counterfactuals[-1]
        except InputError as error:
            raise InputError(f"{probes.path}, {record.name}: {error}") from error
    positions = positions or ("last" if has_answers else "all")
    return Task(list(probes.token_ids.values()), ablation, positions, answers, counterfactuals)


def _has_text(record: Prompt, patching: bool) -> bool:
    """Says whether the record's task needs a tokenizer, which a host without llama.cpp may lack."""
    if patching and record.counterfactual and not record.counterfactual.token_ids:
        return True
    return any(isinstance(each, str) for each in record.answers or ())


def _answer_ids(record: Prompt, text: str | None, extent: Extent, tokenizer: Tokenizer | None) -> tuple[int, int]:
    if record.answers is None:
        raise InputError("other records have an answer and a wrong_answer, so this one needs them too")
    tokens = []
    for key, answer in zip(("answer", "wrong_answer"), record.answers, strict=True):
        ids = [answer] if isinstance(answer, int) else _continuation(text or "", answer, tokenizer)
        if len(ids) != 1:
            raise InputError(
                f"the {key} {answer!r} must be one token, but is {len(ids)}: {_shown(ids, tokenizer)}. "
                "Choose another, and begin it with a space if it starts a new word"
            )
        if problem := extent.token_problem(ids):
            raise InputError(f"the {key} {problem}")
        tokens += ids
    if tokens[0] == tokens[1]:
        raise InputError(f"the answer and the wrong_answer are the same token, {_shown(tokens[:1], tokenizer)}")
    return tokens[0], tokens[1]


def _continuation(text: str, answer: str, tokenizer: Tokenizer | None) -> list[int]:
    """Tokenizes an answer after its prompt, because SentencePiece puts a space before a text that stands alone."""
    if tokenizer is None:
        raise InputError("the model has no tokenizer; give the answers as token ids")
    before, whole = (tokenizer.encode(each, add_special=False) for each in (text, text + answer))
    if whole[: len(before)] == before:
        return whole[len(before) :]
    # The answer merged into the prompt's last token, so only its own spelling can name it.
    alone = tokenizer.encode(answer, add_special=False)
    if tokenizer.vocabulary.spell(alone) != answer:
        raise InputError(f"{answer!r} joins the prompt's end as {_shown(whole[-2:], tokenizer)}; give its token id")
    return alone


def _counterfactual_ids(record: Prompt, ids: Sequence[int], extent: Extent, tokenizer: Tokenizer | None) -> list[int]:
    if record.counterfactual is None:
        raise InputError("--ablation patch needs a counterfactual in each record of a .jsonl or .json file")
    _, other = encode(record.counterfactual, tokenizer)
    if len(other) != len(ids):
        raise InputError(
            f"the counterfactual must have as many tokens as the prompt. It has {len(other)}: "
            f"{_shown(other, tokenizer)}. The prompt has {len(ids)}: {_shown(ids, tokenizer)}"
        )
    if problem := extent.token_problem(other):
        raise InputError(f"the counterfactual {problem}")
    return other


def _shown(ids: Sequence[int], tokenizer: Tokenizer | None) -> str:
    """Lists the tokens one by one. Of a long text it shows the end, where a task's prompts usually differ."""
    shown = ids[-_MOST_SHOWN_TOKENS:]
    words = [repr(tokenizer.vocabulary.spell([token])) if tokenizer else str(token) for token in shown]
    return " ".join(["...", *words] if len(shown) < len(ids) else words)
