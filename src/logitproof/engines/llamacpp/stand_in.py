"""Serves a file's chat templates from a stand-in model of a few hundred weights, so that the file is never loaded."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from gguf import TokenType

from logitproof.engines.llamacpp.server_program import ServerEnded, running_server
from logitproof.engines.servers.connection import Connection
from logitproof.engines.servers.llama_server import LlamaServer
from logitproof.formats.gguf_reader import ARCHITECTURE
from logitproof.formats.gguf_writer import PendingTensor, Plain, typed, write_gguf
from logitproof.model.vocabulary import SENTENCEPIECE, Vocabulary

_WIDTH = 2
_SECONDS_TO_ANSWER, _TRIES = 60, 5
_SIZES: dict[str, Plain] = {
    "llama.block_count": 1,
    "llama.context_length": 256,
    "llama.embedding_length": _WIDTH,
    "llama.feed_forward_length": _WIDTH,
    "llama.attention.head_count": 1,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
}
_NORMS = ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def seen_by_templates(vocabulary: Vocabulary) -> Vocabulary:
    """Returns a small vocabulary with the same templates, and the same texts for the tokens that they can name."""
    named = {field: vocabulary.text_of(getattr(vocabulary, field)) for field in ("bos", "eos", "unknown", "padding")}
    # llama.cpp spells an unused token as nothing, so that one stands for a token that the file does not name.
    types = {"": TokenType.UNUSED} | {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    types |= dict.fromkeys(filter(None, named.values()), TokenType.CONTROL)
    tokens = list(types)
    return Vocabulary.model_construct(
        kind=SENTENCEPIECE,
        tokens=tokens,
        token_types=[int(each) for each in types.values()],
        add_bos=False,
        chat_template=vocabulary.chat_template,
        named_templates=vocabulary.named_templates,
    ).model_copy(update={field: tokens.index(text) for field, text in named.items()})


@contextmanager
def serving_stand_in(program: Path, vocabulary: Vocabulary, architecture: str = "llama") -> Iterator[LlamaServer]:
    """Runs the llama-server on a one-block Llama that has the vocabulary's templates."""
    vocabulary = seen_by_templates(vocabulary)
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (len(vocabulary.tokens), _WIDTH)}
    shapes |= dict.fromkeys(_NORMS, (_WIDTH,)) | {f"blk.0.{name}": (_WIDTH, _WIDTH) for name in _MATRICES}
    tensors = [
        PendingTensor(f"{name}.weight", "F32", shape, np.ones(shape, np.float32).copy) for name, shape in shapes.items()
    ]
    keys = {ARCHITECTURE: architecture} | _SIZES | vocabulary.metadata()
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model := Path(folder, "stand-in.gguf"), {key: typed(value) for key, value in keys.items()}, tensors)
        with running_server(program, model, "--jinja", "--no-warmup", "--threads", "1") as address:
            yield LlamaServer(Connection(address, _SECONDS_TO_ANSWER))


def knows_architecture(program: Path, architecture: str) -> bool:
    """Starts the server on a stand-in of that architecture, and reads from its complaint whether it knew the name."""
    for _ in range(_TRIES):
        try:
            with serving_stand_in(program, Vocabulary.model_construct(), architecture):
                return True
        except ServerEnded as log:
            # On a busy machine, the server may exit before its logging thread has written the complaint.
            if "error" in str(log):
                return "unknown model architecture" not in str(log)
    return False
