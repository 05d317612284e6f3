import struct

import numpy as np

from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.gguf_writer import PendingTensor, rewritable, write_gguf


def text(value):
    return struct.pack("<Q", len(value)) + value.encode()


def test_a_file_is_written_again_byte_for_byte_with_nested_and_empty_arrays_and_its_alignment(tmp_path):
    inner = [struct.pack("<IQQ", 10, 1, 2**40), struct.pack("<IQb", 1, 1, 3), struct.pack("<IQ", 6, 0)]
    keys = [
        text("general.architecture") + struct.pack("<I", 8) + text("any"),
        text("general.alignment") + struct.pack("<II", 4, 128),
        text("nested") + struct.pack("<IIQ", 9, 9, 3) + b"".join(inner),
        text("empty") + struct.pack("<IIQ", 9, 8, 0),
    ]
    header = (
        b"GGUF" + struct.pack("<IQQ", 3, 1, len(keys)) + b"".join(keys) + text("t") + struct.pack("<IQIQ", 1, 32, 0, 0)
    )
    content = header + bytes(-len(header) % 128) + np.arange(32, dtype="<f4").tobytes()
    (tmp_path / "in").write_bytes(content)
    file = read_gguf(tmp_path / "in")
    assert file.metadata["nested"] == [[2**40], [3], []]
    write_gguf(tmp_path / "out", rewritable(file.fields), [PendingTensor.copy_of("t", file.tensors["t"])])
    assert (tmp_path / "out").read_bytes() == content
