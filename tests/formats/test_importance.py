import struct

import numpy as np
import pytest

from logitproof.errors import InputError
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.importance import SquaredInputs, fitted_to, read_importance, write_importance

NAME = "blk.0.attn_q.weight"


def legacy(values, calls=2):
    return struct.pack(f"<ii{len(NAME)}sii{len(values)}f", 1, len(NAME), NAME.encode(), calls, len(values), *values)


def test_both_forms_give_means_and_an_unused_expert_gets_ones(tmp_path):
    inputs = SquaredInputs(np.array([[2.0, 6.0], [0.0, 0.0]]), np.array([2.0, 0.0]))
    write_importance(tmp_path / "imatrix.gguf", {NAME: inputs}, "text", (1, 2))
    assert read_importance(tmp_path / "imatrix.gguf")[NAME].tolist() == [[1, 3], [1, 1]]
    (tmp_path / "imatrix.dat").write_bytes(legacy([2, 6]))
    assert read_importance(tmp_path / "imatrix.dat")[NAME].tolist() == [1, 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an importance matrix"),
        (b"The text that it should be made from.", "not an importance matrix"),
        (legacy([1, 2])[:-1], "not a whole one"),
        (legacy([1, np.nan]), "not finite"),
    ],
)
def test_what_is_none_is_refused(tmp_path, content, message):
    (tmp_path / "imatrix").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_importance(tmp_path / "imatrix")


def test_a_model_or_another_models_matrix_is_refused(converted):
    with pytest.raises(InputError, match="not an importance matrix"):
        read_importance(converted())
    file = read_gguf(converted())
    assert fitted_to(file, {NAME: np.ones(64)}, "given")[NAME].shape == (1, 64)
    with pytest.raises(InputError, match="of another model"):
        fitted_to(file, {NAME: np.ones(32)}, "given")
