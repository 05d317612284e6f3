"""Hidden folders for files that are still being written."""

import fcntl
import os
import platform
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

SCRATCH_PREFIX = ".logitproof-"


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a folder that is removed at the end. It first removes any that a killed process left beside it."""
    # A network disk may not show another machine's locks, so each machine tidies only its own folders.
    prefix = f"{SCRATCH_PREFIX}{zlib.crc32(platform.node().encode()):08x}-"
    for other in parent.glob(f"{prefix}*"):
        with suppress(OSError):
            # A folder that is still empty may be about to be locked.
            if any(other.iterdir()):
                with _locked(other):
                    shutil.rmtree(other)
    with ExitStack() as lock, tempfile.TemporaryDirectory(dir=parent, prefix=prefix) as folder:
        # Where the disk has no locks, no other process gets one either.
        with suppress(OSError):
            lock.enter_context(_locked(Path(folder)))
        yield Path(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
