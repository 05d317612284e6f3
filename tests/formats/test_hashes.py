import os
import time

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
