"""mlx_lm.server, which takes only text, and loads whichever checkpoint a request names."""


from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from logitproof.engines.rounding import Rounding
from logitproof.engines.servers.adapter import IN_BFLOAT16, Listed
from logitproof.engines.servers.connection import Connection, ServerRefusal
from logitproof.engines.servers.openai_style import TRIAL_TEXT, OpenAIStyleServer
from logitproof.errors import LoadError
from logitproof.formats.stored import Array

_MOST_ALTERNATIVES = 10


class MlxServer(OpenAIStyleServer):
    kind = "mlx-lm"
    is_known = names_tokens_by_id = rounds_its_answers = True

    @staticmethod
    def answers(connection: Connection, listed: Sequence[Listed]) -> bool:
        """Says whether the server that has just listed its models is this one, which names no owner of them."""
        return connection.software.startswith("BaseHTTP") and not any(each.owned_by for each in listed)

    def start(self, path: Path, top: int) -> None:
        """Without a name it keeps the model that it was started with. Its list is that of the Hub's cache."""
        self.top = min(top, _MOST_ALTERNATIVES)
        answer = self._completion(TRIAL_TEXT, **self._asking_for_logprobs())
        self.version = (answer.system_fingerprint or "").partition("-")[0]
        values = np.array([value for row in self._read(answer).rows for _, value in row], np.float32)
        if not values.size:
            self.lacks = "it gives no `top_logprobs` by id. Use a newer mlx-lm."
        self.rounding = _rounding_of(values)

    @contextmanager
    def serving(self, path: Path) -> Iterator[str]:
        if not path.is_dir():
            raise LoadError("mlx-lm loads checkpoints, and no GGUF")
        self.model = str(path.absolute())
        try:
            self._completion(TRIAL_TEXT)
        except ServerRefusal as refusal:
            raise LoadError(f"mlx-lm refuses it: {refusal.said[:300]}") from refusal
        yield self.model

    def _asking_for_logprobs(self) -> dict[str, Any]:
        return {"logprobs": True, "top_logprobs": self.top}


def _rounding_of(logprobs: Array) -> Rounding:
    """It computes in the type of the model's weights, and that shows in the bits of its answers."""
    if not (logprobs.view(np.uint32) & 0xFFFF).any():
        return IN_BFLOAT16
    if (logprobs.astype(np.float16) == logprobs).all():
        return Rounding(everywhere="float16", cache_type="f16")
    return Rounding()
