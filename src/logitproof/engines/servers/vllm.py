"""vLLM, which scores a whole prompt of ids through OpenAI's `echo`."""

import math
import re
from pathlib import Path
from typing import Any, ClassVar

from logitproof.engines.servers.adapter import Version
from logitproof.engines.servers.connection import ServerRefusal
from logitproof.engines.servers.openai_style import TRIAL_IDS, TRIAL_TEXT
from logitproof.engines.servers.tokenizing import TokenizingServer

_MOST_PROBABILITY = 1.1


class VllmServer(TokenizingServer):
    kind = "vLLM"
    # It takes the penalties from the model's generation_config.json unless a request sets them.
    sampling: ClassVar[dict[str, Any]] = TokenizingServer.sampling | {"temperature": 0, "repetition_penalty": 1}

    def start(self, path: Path, top: int) -> None:
        own, told = self._chosen(path), self.connection.ask_if_offered(Version, "/version")
        self.model, self.context, self.top = own.id, own.max_model_len, top
        self.version, self.can_tokenize = told.version if told else "", self._tokenizes(prompt=TRIAL_TEXT)
        try:
            self.complete(TRIAL_IDS)
        except ServerRefusal as refusal:
            if not (limit := re.search(r"max allowed: (\d{1,9})", refusal.said)):
                raise
            self.top = int(limit[1])
        if self.top < min(top, 2):
            self.lacks = (
                f"it gives {self.top} log-probabilities at a position. Start it with --max-logprobs 20 or more."
            )
        elif sum(math.exp(min(x or 0, 1)) for _, x in self.complete(TRIAL_IDS).rows[0]) > _MOST_PROBABILITY:
            self.lacks = "it gives logits in place of log-probabilities. Start it with --logprobs-mode raw_logprobs."

    def template_remedy(self, template: str) -> str:
        return "Start it without --chat-template, --default-chat-template-kwargs or another --tokenizer."

    def _asking_for_logprobs(self) -> dict[str, Any]:
        return {"logprobs": self.top, "return_tokens_as_token_ids": True, "ignore_eos": True}
