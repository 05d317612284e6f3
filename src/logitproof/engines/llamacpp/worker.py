"""The process that runs the pinned llama.cpp. It answers the requests of `protocol.py`, and a few more."""

import ctypes
import os
import pickle
import sys
from contextlib import suppress
from typing import IO, Any

import llama_cpp
import numpy as np

from logitproof.engines.llamacpp.key_overrides import key_overrides
from logitproof.engines.llamacpp.library import ggml, start_on_the_cpu
from logitproof.engines.llamacpp.protocol import ContextSettings, receive, send, send_parts

_LOG_LEVELS_SHOWN = (3, 4)  # ggml's WARN and ERROR
_SPECIAL = (
    llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
)


class _GgmlTensor(ctypes.Structure):
    """The leading fields of `struct ggml_tensor`."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("extents", ctypes.c_int64 * 4),
        ("strides", ctypes.c_size_t * 4),
        ("operation_id", ctypes.c_int),
        ("parameters", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("sources", ctypes.c_size_t * 10),
    )


class Refused(Exception):
    pass


class Session:
    """Has a method for each request, which takes its payload and then its numbers."""

    def __init__(self, replies: IO[bytes]) -> None:
        self._replies = replies
        self._model: Any = None
        self._context: Any = None
        self._settings: ContextSettings | None = None
        self._overrides: dict[str, bool | int | float | str] = {}
        self._watching, self._described, self._wanted = False, {0}, list[int]()
        self._callback = llama_cpp.ggml_backend_sched_eval_callback(self._on_node)

    def enter_folder(self, path: bytes) -> None:
        """Makes relative paths mean what they now mean to the caller."""
        os.chdir(path)

    def unload(self, _: bytes = b"") -> None:
        if self._context:
            llama_cpp.llama_free(self._context)
        if self._model:
            llama_cpp.llama_model_free(self._model)
        self._model = self._context = None

    def override(self, pickled: bytes) -> None:
        """Sets the keys that the next `load` takes in place of the file's own."""
        self._overrides = pickle.loads(pickled)

    def load(self, path: bytes, vocabulary_only: int, repack: int) -> None:
        self.unload()
        parameters = llama_cpp.llama_model_default_params()
        parameters.kv_overrides, self._overrides = key_overrides(self._overrides), {}
        parameters.vocab_only = vocabulary_only
        parameters.n_gpu_layers = 0
        # GCC 12 compiles away the setup of AMX's tiles, so those kernels crash. They run only on repacked weights.
        parameters.use_extra_bufts = repack and b"AMX_INT8 = 1" not in llama_cpp.llama_print_system_info()
        if parameters.use_extra_bufts:
            # A mapped file would stay in memory beside its repacked copy.
            parameters.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        self._model = llama_cpp.llama_model_load_from_file(path, parameters)
        _require(self._model)

    def tokenize(self, text: bytes, add_special: int, parse_special: int) -> None:
        # A byte can become three where SentencePiece escapes a space.
        ids = (llama_cpp.llama_token * (3 * len(text) + 8))()
        count = llama_cpp.llama_tokenize(self._vocabulary, text, len(text), ids, len(ids), add_special, parse_special)
        _require(count >= 0)
        self._send(np.array(ids[:count], np.int32))

    def token_roles(self, _: bytes) -> None:
        """Marks the tokens that end generation, and then those that are looked for in a text before it is split."""
        vocabulary = self._vocabulary
        tokens = range(llama_cpp.llama_vocab_n_tokens(vocabulary))
        self._send(bytes(llama_cpp.llama_vocab_is_eog(vocabulary, token) for token in tokens))
        self._send(bytes(bool(llama_cpp.llama_vocab_get_attr(vocabulary, token) & _SPECIAL) for token in tokens))

    def spell(self, _: bytes, *token_ids: int) -> None:
        buffer = ctypes.create_string_buffer(2**12)
        for token in token_ids:
            length = llama_cpp.llama_token_to_piece(self._vocabulary, token, buffer, len(buffer), 0, True)
            _require(length >= 0)
            self._send(buffer.raw[:length])

    def empty_context(self, _: bytes, *numbers: int) -> None:
        if (settings := ContextSettings(*numbers)) == self._settings and self._context:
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
        parameters.flash_attn_type = settings.flash_attention
        # With smaller batches, a sliding window's cache is a ring, as it is in llama.cpp's own programs.
        parameters.swa_full = settings.batch >= settings.capacity
        parameters.offload_kqv = parameters.op_offload = False
        if settings.pooling:
            parameters.embeddings, parameters.pooling_type = True, settings.pooling
        parameters.cb_eval = self._callback
        self._context = llama_cpp.llama_init_from_model(self._model, parameters)
        _require(self._context)

    def control(self, rows: bytes, count: int, width: int) -> None:
        """Applies a control vector from block 1 on. A count of 0 clears it."""
        data = (ctypes.c_float * (count * width)).from_buffer_copy(rows) if count else None
        _require(not llama_cpp.llama_set_adapter_cvec(self._context, data, count * width, width, 1, count))

    def decode(self, payload: bytes, watching: int) -> None:
        entries = np.frombuffer(payload, np.int32).reshape(-1, 4).tolist()
        batch = llama_cpp.llama_batch_init(len(entries), 0, 1)
        batch.n_tokens = len(entries)
        for index, entry in enumerate(entries):
            batch.token[index], batch.pos[index], batch.seq_id[index][0], batch.logits[index] = entry
            batch.n_seq_id[index] = 1
        self._watching, self._described = bool(watching), {0}
        status = llama_cpp.llama_decode(self._context, batch)
        llama_cpp.llama_batch_free(batch)
        _require(status == 0)

    def logits(self, _: bytes, *rows: int) -> None:
        row_type = ctypes.c_float * llama_cpp.llama_vocab_n_tokens(self._vocabulary)
        starts = [llama_cpp.llama_get_logits_ith(self._context, row) for row in rows]
        _require(all(starts))
        send_parts(self._replies, "data", [row_type.from_address(ctypes.addressof(x.contents)) for x in starts])

    def pooled(self, _: bytes, sequence: int) -> None:
        vector = llama_cpp.llama_get_embeddings_seq(self._context, sequence)
        is_ranking = llama_cpp.llama_pooling_type(self._context) == llama_cpp.LLAMA_POOLING_TYPE_RANK
        size = (llama_cpp.llama_model_n_cls_out if is_ranking else llama_cpp.llama_model_n_embd)(self._model)
        self._send(np.ctypeslib.as_array(vector, (size,)))

    def shift(self, _: bytes, end: int, distance: int) -> None:
        """Drops the positions from `end` on, and moves the others. Sends whether the cache can do that."""
        memory = llama_cpp.llama_get_memory(self._context)
        can = llama_cpp.llama_memory_can_shift(memory) and llama_cpp.llama_memory_seq_rm(memory, 0, end, -1)
        if can:
            llama_cpp.llama_memory_seq_add(memory, 0, 0, end, distance)
        self._send(bytes([can]))

    def quantize(self, pickled: bytes) -> None:
        # Most workers never quantize, and this import is a fifth of their start.
        from logitproof.engines.llamacpp.quantizing import quantize_file

        _require(quantize_file(pickle.loads(pickled)))

    def quantize_rows(self, pickled: bytes) -> None:
        """Sends the rows' bytes in each type."""
        from logitproof.engines.llamacpp.quantizing import quantize_rows

        for packed in quantize_rows(*pickle.loads(pickled)):
            self._send(packed)

    @property
    def _vocabulary(self) -> Any:
        return llama_cpp.llama_model_get_vocab(self._model)

    def _send(self, data: Any) -> None:
        send(self._replies, "data", payload=data)

    def _on_node(self, address: int, asking: bool, _: Any) -> bool:
        if not self._watching:
            return not asking
        if asking:
            self._describe(address)
            send(self._replies, "ask", address)
            answer, self._wanted, _ = receive(sys.stdin.buffer)
            return answer == "read"
        while self._wanted:
            tensor = ctypes.c_void_p(self._wanted.pop(0))
            content = np.empty(ggml.ggml_nbytes(tensor), np.uint8)
            ggml.ggml_backend_tensor_get(tensor, content.ctypes.data, 0, len(content))
            self._send(content)
        return True

    def _describe(self, address: int) -> None:
        if address in self._described:
            return
        self._described.add(address)
        tensor, pointer = _GgmlTensor.from_address(address), ctypes.c_void_p(address)
        for source in (sources := tensor.sources[:2]):
            self._describe(source)
        facts = tensor.type, ggml.ggml_is_contiguous(pointer), tensor.parameters[0], *tensor.extents
        names = ggml.ggml_op_desc(pointer) + b" " + ggml.ggml_get_name(pointer)
        send(self._replies, "node", address, *sources, *facts, payload=names, flush=False)


def _require(success: object) -> None:
    if not success:
        raise Refused


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: Any) -> None:
    if level in _LOG_LEVELS_SHOWN:
        os.write(2, text)


def _die(unraisable: Any) -> None:
    """Ends the process on an error in a callback, which ctypes would otherwise swallow."""
    print(unraisable.exc_value, file=sys.stderr, flush=True)
    os._exit(1)


def main() -> None:
    # Whatever llama.cpp prints must not land among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.unraisablehook = _die
    llama_cpp.llama_log_set(_log, None)
    start_on_the_cpu()
    session = Session(replies)
    while True:
        (name, numbers, payload), outcome = receive(sys.stdin.buffer), "refused"
        with suppress(Refused):
            getattr(session, name)(bytes(payload), *numbers)
            outcome = "end"
        send(replies, outcome)


if __name__ == "__main__":
    main()
