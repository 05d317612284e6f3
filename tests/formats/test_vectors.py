import gguf
import numpy as np
import pytest

from logitproof.errors import InputError
from logitproof.formats.vectors import FFN_WRITER, RESIDUAL, Vector, read_vector, write_vector
from tests.tiny import rewrite_gguf

DIRECTIONS = {11: np.array([-3, 0.5]), 3: np.array([1.0, 2.0])}


@pytest.fixture
def written(tmp_path):
    write_vector(tmp_path / "v.gguf", Vector(DIRECTIONS, "project", FFN_WRITER, 0.5))
    return tmp_path / "v.gguf"


def test_the_file_has_glps_keys_types_and_hash(written):
    fields = gguf.GGUFReader(written).fields
    assert fields["glp.content_sha256"].contents() == "7f7746b005589f4bc87ddec595c260984966fc8180a145533f7c955745aefbab"
    assert fields["glp.layer_ids_zero_based"].contents() == "3,11"
    assert [fields[f"glp.{key}"].types[0].name for key in ("spec_version", "alpha_default")] == ["UINT32", "FLOAT32"]
    vector = read_vector(written)
    assert (vector.mode, vector.hook, vector.alpha) == ("project", FFN_WRITER, 0.5)
    np.testing.assert_equal(vector.directions, DIRECTIONS)


def test_a_plain_control_vector_is_added_to_the_residual(tmp_path, written):
    keys = {key: None for key in read_vector(written).metadata if key.startswith("glp.")}
    vector = read_vector(rewrite_gguf(written, tmp_path / "plain.gguf", keys))
    assert (vector.mode, vector.hook, vector.alpha) == ("add", RESIDUAL, 1)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"glp.spec_version": 3}, {}, "GLP version 3"),
        ({"glp.spec_version": 9}, {}, "spec_version"),
        ({"glp.mode": "scale"}, {}, "glp.mode"),
        ({"glp.mode": None}, {}, "glp.mode"),
        ({"glp.hook_point": "embedding"}, {}, "hook_point"),
        ({"glp.rank": 2}, {}, "rank"),
        ({"glp.alpha_default": float("inf")}, {}, "finite"),
        ({"glp.layer_ids_zero_based": "4,12"}, {}, "lists layers"),
        ({"glp.layer_ids_zero_based": ""}, {}, "layer_ids"),
        ({}, {"direction.3": [1, 2.5]}, "hash"),
        ({}, {"direction.3": [1, np.nan]}, "not finite"),
        ({}, {"direction.3": [1, 2, 3]}, "one width"),
        ({}, {"direction.3": [[1, 2]]}, "one row"),
        ({}, {"direction.0": [1, 2]}, "illegal"),
        ({}, {"token_embd.weight": [1, 2]}, "not a steering vector"),
    ],
)
def test_refusals(tmp_path, written, keys, tensors, message):
    with pytest.raises(InputError, match=message):
        read_vector(rewrite_gguf(written, tmp_path / "bad.gguf", keys, tensors))
