"""A file's SHA-256, remembered in the workspace so that a large file is read once."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil

from logitproof.formats.files import replacing, sha256_file, sha256_text
from logitproof.locations import workspace

LEAST_REMEMBERED_BYTES = 2**22
_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")


def content_hash(path: Path) -> str:
    if path.stat().st_size < LEAST_REMEMBERED_BYTES or not _shows_changes(path):
        return sha256_file(path)
    started = time.time_ns()
    # A write through a mapping moves the timestamps only if its page is clean, so every page is written back first.
    with path.open("rb") as file, suppress(OSError):
        os.fsync(file.fileno())
    stamp, changed = _stamp(path)
    entry = workspace() / "cache" / "file_hashes" / sha256_text(stamp)
    with suppress(OSError):
        if re.fullmatch(rb"[0-9a-f]{64}", known := entry.read_bytes()):
            return known.decode()
    digest = sha256_file(path)
    # A second write within one tick of the file system's clock would leave the stamp as it is.
    tick = 20_000_000 if changed % 10**7 else 2_000_000_000
    if started - changed > tick and _stamp(path)[0] == stamp:
        with suppress(OSError), replacing(entry) as scratch:
            scratch.write_bytes(digest.encode())
    return digest


def _shows_changes(path: Path) -> bool:
    """Says whether every edit moves a timestamp. On Windows and on tmpfs, one through a mapping may move none."""
    for disk in psutil.disk_partitions(all=True):
        with suppress(OSError):
            if disk.fstype in _IN_MEMORY and Path(disk.mountpoint).stat().st_dev == path.stat().st_dev:
                return False
    return not psutil.WINDOWS


def _stamp(path: Path) -> tuple[str, int]:
    """Describes a file's state. It includes the inode's change time, which no program can set back."""
    stat = path.stat()
    return f"{stat.st_dev} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}", stat.st_ctime_ns
