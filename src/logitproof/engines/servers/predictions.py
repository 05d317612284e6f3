"""Asks any kind of server for its likeliest tokens along a prompt, in the cheapest way that it has."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from logitproof.engines.feeds import SLAB_OF_LOGITS
from logitproof.engines.servers.adapter import Completion, HalfCharacter, Server, TopTokens
from logitproof.engines.servers.spelling import Spelling
from logitproof.errors import InputError
from logitproof.formats.stored import Array
from logitproof.model.model import ModelFiles
from logitproof.progress import progress_bar

_LEAST_IN_A_ROW = 4
"""A position counts if so many of its likeliest tokens are known by id, or most of them."""


@dataclass(frozen=True)
class Predictions:
    positions: Array
    token_ids: Array
    """The likeliest tokens at each position, with the likeliest first."""
    logprobs: Array


class Predictor:
    def __init__(self, server: Server, model: ModelFiles, spelling: Spelling | None, positions: int) -> None:
        """`positions` is how many of a prompt are asked about, where each takes a request."""
        self._server, self._model, self._spelling = server, model, spelling
        self.positions = max(positions, SLAB_OF_LOGITS // model.extent.vocab_size if server.scores_prompts else 0)
        self.asked, self.answered = set[int](), set[int]()
        """These hold the hash of the tokens up to each position, so that a position that is asked again counts once."""
        self.reach = 0
        """The tokens of the longest opening that got an answer."""
        self.least_top = server.top
        self.speculates = False

    def along(self, token_ids: list[int]) -> Predictions | None:
        """Returns the predictions at the first positions, and at as many spread over the rest."""
        count, first = len(token_ids), self.positions // 2
        spread = np.linspace(count - 1, min(first, count - 1), self.positions - first).round().astype(int)
        positions = np.union1d(np.arange(min(first, count)), spread).tolist()
        with self._server.catching_a_crash():
            if not self._server.scores_prompts:
                return self._known(token_ids, self._one_by_one(token_ids, positions))
            rows = self._checked(self._server.score(token_ids), count, rows=count).rows
        return self._known(token_ids, {position: rows[position] for position in positions})

    def reply(self, token_ids: list[int], count: int) -> tuple[list[int], Predictions | None]:
        """Has the server generate that many tokens. Returns all but the last, and the prediction of each."""
        with self._server.catching_a_crash():
            answer = self._checked(self._server.complete(token_ids, count, fresh=True), len(token_ids), rows=count)
            reply, positions = list(answer.reply[:-1]), range(len(token_ids) - 1, len(token_ids) + count - 1)
            self._require_tokens(reply)
            if len(answer.reply) != count:
                raise InputError(f"{self._server.connection.url} did not name the {count} tokens that it generated")
            if all(answer.rows):
                return reply, self._known(token_ids + reply, dict(zip(positions, answer.rows, strict=True)))
            # The first token of a reply never comes from a draft.
            self.speculates = True
            return reply, self._known(token_ids + reply, self._one_by_one(token_ids + reply, positions))

    def _one_by_one(self, token_ids: list[int], positions: Sequence[int]) -> dict[int, TopTokens]:
        """Asks for the prediction at each position. Each request goes on from the cache of the one before."""
        server = self._server
        rows: dict[int, TopTokens] = dict.fromkeys(positions, ())
        with progress_bar("Asking the server", len(positions)) as advance:
            for position in positions:
                prefix = token_ids[: position + 1]
                with suppress(HalfCharacter):
                    if server.takes_ids:
                        answer = server.complete(prefix, fresh=position == positions[0])
                        rows[position] = self._checked(answer, len(prefix), rows=1).rows[0]
                    elif self._spelling and (text := self._spelling.text_of(prefix)):
                        # Once it has split the text in another way, a later count can agree by chance.
                        if (answer := server.complete(text)).prompt_tokens != len(prefix):
                            break
                        rows[position] = next(iter(answer.rows), ())
                advance(1)
        return rows

    def _known(self, prompt: list[int], rows: Mapping[int, TopTokens]) -> Predictions | None:
        """Keeps the positions that name enough tokens, and of each as many tokens as all of them have."""
        least = min(_LEAST_IN_A_ROW, self._server.top // 2 + 1)
        named = {position: self._by_id(row) for position, row in rows.items()}
        known = {at: [(token, value) for token, value in row if token is not None] for at, row in named.items()}
        kept = {position: row for position, row in known.items() if len(row) >= least}
        # A row without its likeliest token counts against the share of equal top tokens, so it is used only if needed.
        whole = {position: row for position, row in kept.items() if named[position][0][0] is not None}
        kept = whole if 3 * len(whole) >= 2 * len(kept) else kept
        openings = {position: hash(tuple(prompt[: position + 1])) for position in rows}
        self.asked.update(openings.values())
        self.answered.update(openings[position] for position in kept)
        if not kept:
            return None
        width = min(self._server.top, *map(len, kept.values()))
        self.least_top, self.reach = min(self.least_top, width), max(self.reach, max(kept) + 1)
        token_ids = [[token for token, _ in row[:width]] for row in kept.values()]
        self._require_tokens([token for row in token_ids for token in row])
        logprobs = np.array([[value for _, value in row[:width]] for row in kept.values()], np.float32)
        return Predictions(np.array(list(kept)), np.array(token_ids), logprobs)

    def _by_id(self, row: TopTokens) -> list[tuple[int | None, float | None]]:
        """Sorts the tokens from the likeliest down. One whose text could be several has no id."""
        ranked = sorted(row, key=lambda each: -math.inf if each[1] is None else -each[1])
        id_of = self._spelling.id_of if self._spelling else lambda _: None
        return [(id_of(token) if isinstance(token, str) else token, value) for token, value in ranked]

    def _checked(self, answer: Completion, tokens: int, rows: int) -> Completion:
        if answer.prompt_tokens != tokens or len(answer.rows) != rows:
            raise InputError(
                f"{self._server.connection.url} was asked for {rows} predictions on {tokens} tokens, "
                f"and gave {len(answer.rows)} on {answer.prompt_tokens}"
            )
        return answer

    def _require_tokens(self, token_ids: Sequence[int]) -> None:
        if (last := max(token_ids, default=0)) >= self._model.extent.vocab_size:
            url = self._server.connection.url
            raise InputError(f"{url} named token {last}, which {self._model.path} does not have")
