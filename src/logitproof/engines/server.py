"""A running llama-server, seen through the log-probabilities of its likeliest tokens, or an encoder's vector."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from logitproof.engines.base import Backend, Sample, Visit
from logitproof.engines.feeds import Feed
from logitproof.engines.recording import Recording
from logitproof.engines.rounding import Rounding
from logitproof.engines.server_client import LikelyToken, ServerClient
from logitproof.errors import InputError
from logitproof.formats.stored import Array
from logitproof.formats.traces import CacheType
from logitproof.model.model import NativeModel
from logitproof.progress import progress_bar

_PROMPT_BEFORE_A_REPLY, _REPLY = 24, 8


class ServerBackend(Backend):
    name = "server"
    is_llamacpp = can_tokenize = True
    computes_here = has_exact_taps = has_known_kernels = False

    def __init__(
        self, model: NativeModel, client: ServerClient, top: int, positions: int, cache_type: CacheType | None
    ) -> None:
        super().__init__(model)
        self.client, self._top, self._asked = client, min(top, model.extent.vocab_size), positions
        # Its cache is float16 by default, and on a GPU so are its products with float32 weights.
        self.rounding = Rounding(
            like_ggml=True, products="float16", cache_type=cache_type or "f16", flash_attention=True
        )
        self._knows_cache = cache_type is not None or "logits" not in model.graph
        self._speculates = False
        properties, self.sizes = client.describe(model.path)
        # It needs room for the token that it generates, and stops one short of its context.
        self.chat, self.max_tokens = client, properties.default_generation_settings.n_ctx - 2

    def taps(self, cached: bool = False) -> tuple[str, ...]:
        return (self.model.graph.output,)

    def tokenize(self, text: str, add_special: bool) -> list[int]:
        return self.client.encode(text, add_special)

    def coarser(self) -> list[Rounding]:
        types: tuple[CacheType, ...] = () if self._knows_cache else ("q8_0", "q4_0")
        return [replace(self.rounding, cache_type=each) for each in types]

    def feeds(self, tokens: int) -> list[Feed]:
        if "logits" not in self.model.graph or tokens < 2 * _REPLY:
            return []
        chunks = (min(tokens - _REPLY, _PROMPT_BEFORE_A_REPLY), *[1] * (_REPLY - 1))
        return [Feed(label="and a reply that the server generates", chunks=chunks, reply_token=self.client.letter)]

    def fed(self, token_ids: Sequence[int], feed: Feed) -> Backend:
        if "logits" not in self.model.graph:
            return self._embedded(token_ids)
        if feed.reply_token is not None:
            rows = self._reply(token_ids, positions := np.arange(feed.chunks[0] - 1, len(token_ids)))
        else:
            count, first = len(token_ids), self._asked // 2
            spread = np.linspace(count - 1, min(first, count - 1), self._asked - first).round().astype(int)
            rows = self._prefixes(token_ids, positions := np.union1d(np.arange(min(first, count)), spread))
        recording = Recording(self, self.rounding, np.diff(positions, prepend=-1).tolist())
        recording.sample = Sample(positions, ids := np.array([[each.id for each in row] for row in rows]))
        if ids.max() >= self.model.extent.vocab_size:
            raise InputError(f"{self.client.url} named token {ids.max()}, which {self.model.path} does not have")
        recording.add("logits", np.array([[each.logprob for each in row] for row in rows], np.float32))
        return recording

    def limits(self) -> list[str]:
        limits = [] if self.sizes else ["The sizes of the server's model, which it does not tell."]
        if "logits" in self.model.graph:
            limits += [
                f"All but the server's {self._top} likeliest tokens, at up to {self._asked} positions of a prompt.",
                "The server's sampling, and how it reads tool calls out of a reply.",
            ]
        if self._speculates:
            limits.append("The server's speculative decoding: it gives no probabilities for the tokens of a draft.")
        return limits

    def _reply(self, token_ids: Sequence[int], positions: Array) -> list[list[LikelyToken]]:
        """Makes the server generate the tokens after the first position, which must all be the same."""
        prompt, reply = token_ids[: positions[0] + 1], [token_ids[-1]] * len(positions)
        rows = self.client.likeliest(prompt, self._top, fresh=True, reply=reply)
        if all(rows):
            return rows
        # The first token of a reply never comes from a draft.
        self._speculates = True
        return self._prefixes(token_ids, positions)

    def _prefixes(self, token_ids: Sequence[int], positions: Array) -> list[list[LikelyToken]]:
        """Asks for the prediction at each position. Each request goes on from the cache of the one before."""
        rows: list[list[LikelyToken]] = []
        with progress_bar("Asking the server", len(positions)) as advance:
            for position in positions:
                prefix = token_ids[: position + 1]
                rows += self.client.likeliest(prefix, self._top, fresh=not rows, reply=[self.client.letter])
                advance(1)
        return rows

    def _embedded(self, token_ids: Sequence[int]) -> Backend:
        if len(vector := self.client.embed(token_ids)) != (width := self.model.extent.width):
            raise InputError(f"{self.client.url} gave a vector of {len(vector)} values, and not of {width}")
        recording = Recording(self, self.rounding, [len(token_ids)])
        recording.add("pooled", np.array([vector], np.float32))
        return recording

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        raise InputError("a server shows only its likeliest tokens, so `verify` is the one check that can use it")
