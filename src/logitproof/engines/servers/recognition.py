"""Finds out which kind of server is at an address, by requests that change nothing."""

from logitproof.engines.servers.adapter import Listing, Server, Version
from logitproof.engines.servers.connection import Connection, StrangeAnswer
from logitproof.engines.servers.llama_server import LlamaServer, Properties
from logitproof.engines.servers.mlx_lm import MlxServer
from logitproof.engines.servers.ollama import OllamaServer
from logitproof.engines.servers.openai_style import OpenAIStyleServer
from logitproof.engines.servers.sglang import SglangServer
from logitproof.engines.servers.vllm import VllmServer

_BY_OWNER: dict[str | None, type[Server]] = {"llamacpp": LlamaServer, "vllm": VllmServer, "sglang": SglangServer}


def recognize(connection: Connection, model: str | None = None) -> Server:
    """Returns the server's adapter, for the model of that name."""
    try:
        listed = connection.ask(Listing, "/v1/models").data or []
    except StrangeAnswer:
        # mlx-lm breaks off its list on a machine that has no cache of the Hub.
        if not MlxServer.answers(connection, listed := []):
            raise
    if kind := next((_BY_OWNER[each.owned_by] for each in listed if each.owned_by in _BY_OWNER), None):
        return kind(connection, listed, model)
    if MlxServer.answers(connection, listed):
        return MlxServer(connection, listed, model)
    if told := connection.ask_if_offered(Version, "/api/version"):
        (server := OllamaServer(connection, listed, model)).version = told.version
        return server
    # A proxy may list the models itself, and pass all else on to a llama-server.
    kind = LlamaServer if connection.ask_if_offered(Properties, "/props") else OpenAIStyleServer
    return kind(connection, listed, model)
