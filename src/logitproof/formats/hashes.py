"""A file's SHA-256, remembered in the workspace so that a large file is read once."""

import re
import time
from contextlib import suppress
from pathlib import Path

from logitproof.formats.files import replacing, sha256_file, sha256_text
from logitproof.locations import workspace

LEAST_REMEMBERED_BYTES = 2**22


def content_hash(path: Path) -> str:
    started, (stamp, changed) = time.time_ns(), _stamp(path)
    if path.stat().st_size < LEAST_REMEMBERED_BYTES:
        return sha256_file(path)
    entry = workspace() / "cache" / "hashes" / sha256_text(stamp)
    with suppress(OSError):
        if re.fullmatch(rb"[0-9a-f]{64}", known := entry.read_bytes()):
            return known.decode()
    digest = sha256_file(path)
    # A second write within one tick of the file system's clock would leave the stamp as it is.
    tick = 20_000_000 if changed % 10**7 else 2_000_000_000
    if started - changed > tick and _stamp(path)[0] == stamp:
        with suppress(OSError), replacing(entry) as scratch:
            scratch.write_text(digest)
    return digest


def _stamp(path: Path) -> tuple[str, int]:
    """No program can set the time of an inode's last change, so a rewrite that restores the other fields shows."""
    stat = path.stat()
    return f"{stat.st_dev} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}", stat.st_ctime_ns
