import os
import tempfile
import time
from pathlib import Path

import gguf
import psutil
import pytest

from logitproof.formats import hashes
from logitproof.formats.files import sha256_file


def test_a_large_file_is_read_once_and_a_disguised_rewrite_is_noticed(tmp_path, monkeypatch):
    reads, path = [], tmp_path / "large"
    monkeypatch.setattr(hashes, "sha256_file", lambda path: reads.append(path) or sha256_file(path))
    path.write_bytes(bytes(hashes.LEAST_REMEMBERED_BYTES))
    before, later = path.stat(), time.time_ns() + 10**10
    with monkeypatch.context() as patch:
        patch.setattr(hashes.time, "time_ns", lambda: later)
        assert hashes.content_hash(path) == hashes.content_hash(path) == sha256_file(path)
    assert len(reads) == 1
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as file:
            file.write(b"x")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hashes.content_hash(path) == sha256_file(path)


@pytest.mark.parametrize("in_memory", [False, True])
def test_each_edit_through_one_mapping_is_noticed(tmp_path, converted, in_memory):
    if in_memory and not os.access("/dev/shm", os.W_OK):
        pytest.skip("there is no file system in memory")
    with tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else tmp_path) as folder:
        path = Path(folder, "large.gguf")
        path.write_bytes(converted().read_bytes() + bytes(hashes.LEAST_REMEMBERED_BYTES))
        weights = gguf.GGUFReader(path, "r+").tensors[0].data.reshape(-1)
        for value in (1, 2, 3):
            weights[0] = value
            # The hash of a file that has only just changed is never remembered.
            time.sleep(0.05)
            assert hashes.content_hash(path) == sha256_file(path)


def test_no_hash_is_remembered_on_windows(tmp_path, monkeypatch):
    reads, path, later = [], tmp_path / "large", time.time_ns() + 10**10
    path.write_bytes(bytes(hashes.LEAST_REMEMBERED_BYTES))
    monkeypatch.setattr(hashes, "sha256_file", lambda path: reads.append(path) or sha256_file(path))
    monkeypatch.setattr(hashes.time, "time_ns", lambda: later)
    monkeypatch.setattr(psutil, "WINDOWS", True)
    assert hashes.content_hash(path) == hashes.content_hash(path)
    assert len(reads) == 2
