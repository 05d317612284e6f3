"""The /tokenize route that vLLM and SGLang share, which takes a text or a chat."""

from functools import cached_property
from http import HTTPStatus

from logitproof.engines.servers.adapter import Rendering, TokenIds, chat_request
from logitproof.engines.servers.openai_style import TRIAL_TEXT, OpenAIStyleServer
from logitproof.formats.prompts import Prompt


class TokenizingServer(OpenAIStyleServer):
    is_known = takes_switches = takes_ids = names_tokens_by_id = scores_prompts = gives_replies = True
    crash_statuses = (HTTPStatus.INTERNAL_SERVER_ERROR,)

    def encode(self, text: str, add_special: bool) -> list[int]:
        return self._post(TokenIds, "/tokenize", {"prompt": text, "add_special_tokens": add_special}).tokens

    def render(self, chat: Prompt) -> Rendering | None:
        if not self._tokenizes_chats:
            return super().render(chat)
        return self._post(TokenIds, "/tokenize", chat_request(chat)).tokens

    def _tokenizes(self, **request: object) -> bool:
        """Older versions lack the route or a part of it, and a gateway may pass on only /v1."""
        return self.connection.ask_if_offered(TokenIds, "/tokenize", request | {"model": self.model}) is not None

    @cached_property
    def _tokenizes_chats(self) -> bool:
        return self._tokenizes(messages=[{"role": "user", "content": TRIAL_TEXT}])
