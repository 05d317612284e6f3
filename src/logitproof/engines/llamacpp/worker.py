"""The process that loads llama.cpp. It answers each request with a stream of items, then an end mark."""

import ctypes
import os
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from logitproof.engines.llamacpp.key_overrides import key_overrides
from logitproof.engines.llamacpp.node import Key
from logitproof.engines.llamacpp.pinned_node import PinnedNode
from logitproof.engines.llamacpp.requests import Batch, ContextSettings, Quantization
from logitproof.formats.stored import Array

Send = Callable[[Any], None]
_LOG_LEVELS_SHOWN = (3, 4)  # ggml's WARN and ERROR
_SPECIAL = (
    llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
)


class Refused(Exception):
    pass


class Session:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._model: Any = None
        self._context: Any = None
        self._settings: ContextSettings | None = None
        self._watched: set[Key] = set()
        self._callback = llama_cpp.ggml_backend_sched_eval_callback(self._on_node)

    def enter_folder(self, path: Path) -> None:
        """Makes relative paths mean what they now mean to the caller."""
        os.chdir(path)

    def unload(self) -> None:
        if self._context:
            llama_cpp.llama_free(self._context)
        if self._model:
            llama_cpp.llama_model_free(self._model)
        self._model = self._context = None

    def load(self, path: bytes, vocabulary_only: bool, repack: bool, overrides: Mapping[str, bool | int | str]) -> None:
        """`overrides` take the place of the file's keys."""
        self.unload()
        parameters = llama_cpp.llama_model_default_params()
        parameters.kv_overrides = key_overrides(overrides)
        parameters.vocab_only = vocabulary_only
        parameters.n_gpu_layers = 0
        # GCC 12 compiles away the setup of AMX's tiles, so those kernels crash. They run only on repacked weights.
        repack = repack and b"AMX_INT8 = 1" not in llama_cpp.llama_print_system_info()
        parameters.use_extra_bufts = repack
        if repack:
            # A mapped file would stay in memory beside its repacked copy.
            parameters.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        self._model = llama_cpp.llama_model_load_from_file(path, parameters)
        if not self._model:
            raise Refused("could not load the file")

    def tokenize(self, text: bytes, add_special: bool, parse_special: bool) -> None:
        # A byte can become three where SentencePiece escapes a space.
        ids = (llama_cpp.llama_token * (3 * len(text) + 8))()
        vocabulary = llama_cpp.llama_model_get_vocab(self._model)
        count = llama_cpp.llama_tokenize(vocabulary, text, len(text), ids, len(ids), add_special, parse_special)
        if count < 0:
            raise Refused("could not tokenize the text")
        self._send(ids[:count])

    def token_roles(self) -> None:
        """Sends the tokens that end generation, and then those that are looked for in a text before it is split."""
        vocabulary = llama_cpp.llama_model_get_vocab(self._model)
        tokens = range(llama_cpp.llama_vocab_n_tokens(vocabulary))
        self._send({token for token in tokens if llama_cpp.llama_vocab_is_eog(vocabulary, token)})
        self._send({token for token in tokens if llama_cpp.llama_vocab_get_attr(vocabulary, token) & _SPECIAL})

    def pieces(self, token_ids: Sequence[int]) -> None:
        vocabulary, buffer = llama_cpp.llama_model_get_vocab(self._model), ctypes.create_string_buffer(2**12)
        for token in token_ids:
            length = llama_cpp.llama_token_to_piece(vocabulary, token, buffer, len(buffer), 0, True)
            if length < 0:
                raise Refused(f"could not spell token {token}")
            self._send(buffer.raw[:length])

    def empty_context(self, settings: ContextSettings) -> None:
        if self._context and settings == self._settings:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
            return
        self._settings = settings
        if self._context:
            llama_cpp.llama_free(self._context)
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx, parameters.n_seq_max = settings.capacity * settings.sequences, settings.sequences
        parameters.n_batch = parameters.n_ubatch = settings.batch * settings.sequences
        parameters.n_threads = parameters.n_threads_batch = settings.threads
        parameters.type_k = parameters.type_v = settings.cache_type
        parameters.flash_attn_type, parameters.swa_full = settings.flash_attention, settings.keeps_old_keys
        parameters.offload_kqv = parameters.op_offload = False
        if settings.pooling:
            parameters.embeddings, parameters.pooling_type = True, settings.pooling
        parameters.cb_eval = self._callback
        self._context = llama_cpp.llama_init_from_model(self._model, parameters)
        if not self._context:
            raise Refused("could not create a context")

    def control(self, rows: Any) -> None:
        """No rows clear it."""
        data = rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float)) if len(rows) else None
        if llama_cpp.llama_set_adapter_cvec(self._context, data, rows.size, rows.shape[1], 1, len(rows)):
            raise Refused("could not apply the control vector")

    def decode(self, request: Batch, watched: set[Key]) -> None:
        """Sends each watched node, and then the logits or the pooled vector."""
        self._watched, entries = watched, request.entries()
        batch = llama_cpp.llama_batch_init(len(entries), 0, 1)
        batch.n_tokens = len(entries)
        for index, entry in enumerate(entries):
            batch.token[index], batch.pos[index], batch.seq_id[index][0] = entry
            # Without logits at every position, the last block drops rows.
            batch.n_seq_id[index], batch.logits[index] = 1, True
        status = llama_cpp.llama_decode(self._context, batch)
        llama_cpp.llama_batch_free(batch)
        if status:
            raise Refused(f"could not decode (status {status})")
        if request.rows is None:
            vector = llama_cpp.llama_get_embeddings_seq(self._context, len(request.sequences) - 1)
            result = np.ctypeslib.as_array(vector, (1, llama_cpp.llama_model_n_embd(self._model)))
        else:
            width = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
            result = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (len(entries), width))
            result = result if len(request.rows) == len(entries) else result[request.wanted_rows()]
        self._send((None, result, None))

    def shift(self, end: int, distance: int) -> None:
        """Drops the positions from `end` on, and moves the others. Sends whether the cache can do that."""
        memory = llama_cpp.llama_get_memory(self._context)
        can = llama_cpp.llama_memory_can_shift(memory) and llama_cpp.llama_memory_seq_rm(memory, 0, end, -1)
        if can:
            llama_cpp.llama_memory_seq_add(memory, 0, 0, end, distance)
        self._send(bool(can))

    def quantize(self, request: Quantization) -> None:
        # Most workers never quantize, and this import is a fifth of their start.
        from logitproof.engines.llamacpp.quantizing import quantize_file

        if not quantize_file(request):
            raise Refused("could not quantize")

    def quantize_rows(self, rows: Array, type_names: Sequence[str], importance: Array | None) -> None:
        """Sends the rows' bytes in each type."""
        from logitproof.engines.llamacpp.quantizing import quantize_rows

        for packed in quantize_rows(rows, type_names, importance):
            self._send(packed)

    def _on_node(self, address: int, asking: bool, _: Any) -> bool:
        if asking:
            return bool(self._watched and self._watched & PinnedNode(address).keys())
        for item in PinnedNode(address).items(self._watched):
            self._send(item)
        return True


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: Any) -> None:
    if level in _LOG_LEVELS_SHOWN:
        os.write(2, text)


def _die(unraisable: Any) -> None:
    """ctypes would otherwise swallow an error in a callback and carry on."""
    print(unraisable.exc_value, file=sys.stderr, flush=True)
    os._exit(1)


def main() -> None:
    # Whatever llama.cpp prints must not land among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.unraisablehook = _die

    def reply(kind: str, payload: Any) -> None:
        pickle.dump((kind, payload), replies, protocol=5)
        replies.flush()

    llama_cpp.llama_log_set(_log, None)
    llama_cpp.llama_backend_init()
    session = Session(lambda item: reply("item", item))
    while True:
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            getattr(session, method)(*arguments)
        except Refused as refusal:
            reply("refused", str(refusal))
        else:
            reply("end", None)


if __name__ == "__main__":
    main()
