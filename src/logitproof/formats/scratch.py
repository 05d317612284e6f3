"""Hidden folders for files that are still being written."""

import platform
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock

SCRATCH_PREFIX = ".logitproof-"
_FILES = "files"


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a folder that is removed at the end. It first removes any that a killed process left beside it."""
    # A network disk may not show another machine's locks, so each machine tidies only its own folders.
    prefix = f"{SCRATCH_PREFIX}{zlib.crc32(platform.node().encode()):08x}-"
    # A folder gets this part only once its lock is held, so one without it may be about to be locked.
    for files in parent.glob(f"{prefix}*/{_FILES}"):
        with suppress(OSError):
            with _lock(files.parent):
                pass
            shutil.rmtree(files.parent)
    # Windows deletes no file that another program has open. The next folder's tidying then tries again.
    with (
        tempfile.TemporaryDirectory(dir=parent, prefix=prefix, ignore_cleanup_errors=True) as folder,
        ExitStack() as lock,
    ):
        # Where the disk has no locks, no other process gets one either.
        with suppress(OSError):
            lock.enter_context(_lock(Path(folder)))
        (files := Path(folder, _FILES)).mkdir()
        yield files


def _lock(folder: Path) -> BaseFileLock:
    return FileLock(folder / "lock", timeout=0, thread_local=False)
