import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logitproof.errors import InputError
from logitproof.formats.gguf_reader import read_gguf
from logitproof.model.model import open_model

TENSORS = {f"t{index}": np.full((2, 3), index, np.float32) for index in range(5)}


def write_with_gguf(path, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, values in TENSORS.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_holds_the_tensors(path):
    assert {name: tensor.rows().tolist() for name, tensor in read_gguf(path).tensors.items()} == {
        name: values.tolist() for name, values in TENSORS.items()
    }


def test_agrees_with_the_gguf_package(converted):
    ours, theirs = read_gguf(converted("q8_0")), gguf.GGUFReader(converted("q8_0"))
    assert ours.metadata == {
        key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")
    }
    assert [(each.name, each.type, each.offset, each.nbytes) for each in ours.tensors.values()] == [
        (each.name, each.tensor_type.name, each.data_offset, each.n_bytes) for each in theirs.tensors
    ]


@pytest.mark.parametrize("alignment", [8, 64, 4096])
def test_any_alignment_and_any_name(tmp_path, alignment):
    assert_holds_the_tensors(write_with_gguf(tmp_path / "sha256-0a1b", alignment))


def test_shards_are_joined_and_must_all_be_there(tmp_path):
    write_with_gguf(tmp_path / "m.gguf", split_max_tensors=2)
    first, second, third = sorted(tmp_path.iterdir())
    assert_holds_the_tensors(first)
    with pytest.raises(InputError, match="not the first shard"):
        read_gguf(second)
    third.unlink()
    with pytest.raises(InputError, match="shard 3 of 3 is missing"):
        read_gguf(first)


def test_big_endian_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match="big-endian"):
        read_gguf(write_with_gguf(tmp_path / "m.gguf", endianess=gguf.GGUFEndian.BIG))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("mutants") / "m.gguf"


@pytest.mark.slow
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_a_mutated_header_opens_or_raises_our_error(converted, scratch, data):
    file = read_gguf(converted())
    content = bytearray(converted().read_bytes())
    starts = [0, *file.key_offsets.values(), *file.tensor_offsets.values()]
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(st.sampled_from(starts)) + data.draw(st.integers(0, 60))] = data.draw(st.integers(0, 255))
    scratch.write_bytes(content)
    try:
        assert open_model(scratch).weights["embed"].shape == (320, 64)
    except InputError as error:
        assert str(scratch) in str(error)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(length=st.integers(0, 12_000))
def test_a_cut_file_is_called_one(converted, scratch, length):
    scratch.write_bytes(converted().read_bytes()[:length])
    with pytest.raises(InputError, match=r"at byte \d+: .*cut download"):
        read_gguf(scratch)


def test_a_tensor_off_the_files_own_alignment_is_refused(tmp_path):
    path, key = write_with_gguf(tmp_path / "m.gguf", alignment=8), b"general.alignment\x04\0\0\0"
    path.write_bytes(path.read_bytes().replace(key + b"\x08", key + b"\x10") + bytes(16))
    with pytest.raises(InputError, match="offset 24 is not aligned to 16"):
        read_gguf(path)
