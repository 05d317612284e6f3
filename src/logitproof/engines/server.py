"""A running server, seen through the log-probabilities of its likeliest tokens, or an encoder's vector."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import numpy as np

from logitproof.engines.any_family.values import ShownValues
from logitproof.engines.base import Backend, Sample, Visit
from logitproof.engines.engine import Engine, ValueEngine
from logitproof.engines.feeds import Feed
from logitproof.engines.probes import open_tokenizer
from logitproof.engines.recording import Recording
from logitproof.engines.rounding import Precision, Rounding
from logitproof.engines.servers.adapter import Server
from logitproof.engines.servers.predictions import Predictions, Predictor
from logitproof.engines.servers.spelling import Spelling
from logitproof.errors import EngineError, InputError, LoadError, MissingExtraError
from logitproof.formats.traces import CacheType
from logitproof.model.model import ModelFiles, NativeModel

_PROMPT_BEFORE_A_REPLY, _REPLY = 24, 8
_LEAST_POSITIONS = 16
_NO_VECTORS = (
    "an embedding model's vectors are read only from llama-server, and only in a family with built-in steps. "
    "Give a trace of them instead."
)
_OTHER_WEIGHTS = (
    "it may have the file's weights or the source's, and this family has no built-in steps by which to tell. "
    "Verify the checkpoint that it serves, with no source."
)


@dataclass(frozen=True, kw_only=True)
class Served:
    """A server, and how it is asked."""

    server: Server
    top: int
    positions: int
    cache_type: CacheType | None
    source: ModelFiles | None
    """A server that takes or gives text needs a tokenizer, and this one's comes first."""


class _ServedEngine(Engine):
    name = "server"
    computes_here = False
    server: Server

    def __init__(self, model: ModelFiles, served: Served, *, is_encoder: bool, unfit: str = "") -> None:
        """`unfit` says why this model cannot be judged on this server."""
        self.model, self.server, self._is_encoder = model, (server := served.server), is_encoder
        if not unfit:
            server.start(model.path, min(served.top, model.extent.vocab_size))
        self.lacks = unfit or server.lacks
        self._spelling: Spelling | None = None
        with ExitStack() as stack:
            if not (self.lacks or (server.takes_ids and server.names_tokens_by_id)):
                self._open_spelling(served.source, stack)
            self._stack = stack.pop_all()
        self.title, self.sizes = f"{server.title} at {server.connection.url}", server.sizes
        self.is_llamacpp, self.may_run_source = server.is_llamacpp, server.may_run_source
        self.can_tokenize, self.has_this_file = server.can_tokenize and not unfit, server.has_this_file
        self.rounding = replace(server.rounding, cache_type=served.cache_type or server.rounding.cache_type)
        self._answers_in: Precision = server.rounding.everywhere if server.rounds_its_answers else "float32"
        # It needs room for the token that it generates, and llama-server stops one short of its context.
        self.max_tokens = server.context and max(1, server.context - 2)
        self._predictor = Predictor(server, model, self._spelling, served.positions)
        self._longest: list[int] = []
        self._replies: dict[Feed, Predictions | EngineError | None] = {}

    @property
    def reach(self) -> int | None:
        return None if self._is_encoder else self._predictor.reach

    def tokenize(self, text: str, add_special: bool) -> list[int]:
        return self.server.encode(text, add_special)

    def respelled(self, token_ids: list[int]) -> list[int]:
        return self._spelling.respelled(token_ids) if self._spelling and not self.server.takes_ids else token_ids

    def feeds(self, tokens: int) -> list[Feed]:
        """The server generates its reply here already, because the feed must state the tokens."""
        if self._is_encoder or tokens < 2 * _REPLY or not self.server.gives_replies:
            return []
        opening = self._longest[: min(tokens - _REPLY, _PROMPT_BEFORE_A_REPLY)]
        feed = Feed(label="and a reply that the server generates", chunks=(len(opening),), reply=())
        try:
            reply, predictions = self._predictor.reply(opening, _REPLY)
            feed = replace(feed, chunks=(len(opening), *[1] * len(reply)), reply=tuple(reply))
            self._replies[feed] = predictions
        except EngineError as crash:
            self._replies[feed] = crash
        return [feed]

    def gaps(self) -> list[str]:
        asked, answered = len(self._predictor.asked), len(self._predictor.answered)
        if answered >= min(_LEAST_POSITIONS, asked / 2) and (answered or not asked):
            return []
        return [
            f"The server's predictions: only {answered} of {asked} positions could be used. Where tokens travel "
            "as text, the server must split it as the model's tokenizer does. Give longer prompts of plain ASCII."
        ]

    def limits(self) -> list[str]:
        predictor = self._predictor
        limits = [] if self.sizes else ["The sizes of the server's model, which it does not tell."]
        if not self._is_encoder:
            top = " to ".join(map(str, dict.fromkeys([predictor.least_top, self.server.top])))
            limits += [
                f"All but the server's {top} likeliest tokens, at up to {predictor.positions:,} positions of a prompt.",
                "The server's sampling, and how it reads tool calls out of a reply.",
            ]
        if lost := len(predictor.asked - predictor.answered):
            limits.append(
                f"{lost} of the {len(predictor.asked)} positions that were chosen, where no text gave the server the "
                "same tokens, or where its answer did not tell which tokens it meant."
            )
        if predictor.speculates:
            limits.append("The server's speculative decoding: it gives no probabilities for the tokens of a draft.")
        return limits

    def close(self) -> None:
        self._stack.close()

    def _open_spelling(self, source: ModelFiles | None, stack: ExitStack) -> None:
        with suppress(MissingExtraError, LoadError):
            tokenizer = open_tokenizer(self.model, source, stack)
            self._spelling = Spelling(tokenizer) if tokenizer else None
        if self._spelling is None:
            self.lacks = (
                "it takes or gives tokens as text, and no tokenizer of this model could be run here. "
                "Give a checkpoint with its tokenizer as --source."
            )
        elif not self.server.takes_ids:
            self._spelling.follow(self.server.count_tokens)

    def _predicted(self, token_ids: Sequence[int], feed: Feed) -> Predictions | None:
        if feed.reply is None:
            self._longest = max(self._longest, list(token_ids), key=len)
            return self._predictor.along(list(token_ids))
        if isinstance(outcome := self._replies[feed], EngineError):
            raise outcome
        return outcome


class ServerBackend(_ServedEngine, Backend):
    model: NativeModel
    has_exact_taps = has_known_kernels = False

    def __init__(self, model: NativeModel, served: Served) -> None:
        Backend.__init__(self, model)
        is_encoder = "logits" not in model.graph
        unfit = _NO_VECTORS if is_encoder and not served.server.embeds else ""
        super().__init__(model, served, is_encoder=is_encoder, unfit=unfit)
        self._knows_cache = served.cache_type is not None or is_encoder
        self.may_shift_logits = served.server.rounds_its_answers

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        return (self.model.graph.output,)

    def stored_as(self, tap: str) -> Precision:
        return self._answers_in

    def coarser(self) -> list[Rounding]:
        types: tuple[CacheType, ...] = () if self._knows_cache else ("q8_0", "q4_0")
        return [replace(self.rounding, cache_type=each) for each in types]

    def fed(self, token_ids: Sequence[int], feed: Feed) -> Backend | None:
        if self._is_encoder:
            return self._embedded(list(token_ids))
        if (predictions := self._predicted(token_ids, feed)) is None:
            return None
        recording = Recording(self, self.rounding, np.diff(predictions.positions, prepend=-1).tolist())
        recording.sample = Sample(predictions.positions, predictions.token_ids)
        recording.add("logits", predictions.logprobs)
        return recording

    def _embedded(self, token_ids: list[int]) -> Backend:
        if len(vector := self.server.embed(token_ids)) != (width := self.model.extent.width):
            raise InputError(f"{self.server.connection.url} gave a vector of {len(vector)} values, and not of {width}")
        recording = Recording(self, self.rounding, [len(token_ids)])
        recording.add("pooled", np.array([vector], np.float32))
        return recording

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        raise InputError("a server shows only its likeliest tokens, so `verify` is the one check that can use it")


class ServerValues(_ServedEngine, ValueEngine):
    """Shows a server's predictions on a model that has no built-in steps, for transformers to judge."""

    def __init__(self, model: ModelFiles, served: Served) -> None:
        unfit = _OTHER_WEIGHTS if served.source and (served.server.may_run_source or not model.gguf) else ""
        unfit = _NO_VECTORS if model.pooling or (served.source and served.source.pooling) else unfit
        super().__init__(model, served, is_encoder=False, unfit=unfit)

    def show_values(
        self, token_ids: Sequence[int], feed: Feed, names: Collection[str] | None, *, once: bool = False
    ) -> ShownValues:
        if (predictions := self._predicted(token_ids, feed)) is None:
            return ShownValues(values={}, rounding=self.rounding)
        return ShownValues(
            values={"logits": predictions.logprobs},
            rounding=self.rounding,
            output_rows=predictions.positions,
            top_ids=predictions.token_ids,
            top_has_gaps=not self.server.names_tokens_by_id,
            may_shift_logits=True,
            stored_as={"logits": self._answers_in},
        )
