"""With this folder on PYTHONPATH, Python lacks what it lacks on Windows, and is as strict about files as Windows."""

import builtins
import errno
import os
import signal
import sys
import types

# psutil takes its answers from POSIX here, where on Windows it would ask the system in another way.
import psutil

POSIX_MODULES = ("fcntl", "grp", "pty", "pwd", "resource", "termios", "tty")
POSIX_NAMES = {
    os: "O_DIRECTORY O_NOFOLLOW O_NONBLOCK fork getpgid killpg major minor mkfifo pread setsid sync",
    signal: "SIGALRM SIGCHLD SIGHUP SIGPIPE SIGQUIT SIGUSR1 alarm",
}
# The libraries' own code for Linux needs these, so only ours goes without them.
NAMES_OF_LIBRARIES = {
    "os": {"getuid", "geteuid", "register_at_fork", "sched_getaffinity", "statvfs", "uname"},
    "psutil": set(),
    "signal": {"SIGKILL"},
}


class Lacking(types.ModuleType):
    WINDOWS, LINUX, POSIX = True, False, False

    def __getattr__(self, name):
        if name in NAMES_OF_LIBRARIES[self.__name__]:
            raise AttributeError(name)
        return getattr(sys.modules[self.__name__], name)


def importing(name, scope=None, *arguments, real=builtins.__import__, **options):
    if (scope or {}).get("__name__", "").startswith("logitproof"):
        if name in POSIX_MODULES:
            raise ModuleNotFoundError(name)
        if name in NAMES_OF_LIBRARIES:
            return Lacking(name)
    return real(name, scope, *arguments, **options)


def files_in_use():
    for process in (ours := psutil.Process(), *ours.children(recursive=True)):
        yield from (each.path for each in (*process.open_files(), *process.memory_maps()))


def audit(event, arguments):
    if event == "os.symlink":
        raise OSError(errno.EINVAL, "A required privilege is not held by the client")
    if event == "os.rename" and {os.path.realpath(each) for each in arguments[:2]} & set(files_in_use()):
        raise PermissionError(errno.EACCES, "The file is being used by another process", arguments[0])
    if event == "open" and arguments[2] & os.O_CREAT and set(os.path.basename(str(arguments[0]))) & set('<>:"|?*'):  # noqa: PTH119
        raise OSError(errno.EINVAL, "Invalid argument", arguments[0])


for module, names in POSIX_NAMES.items():
    for name in names.split():
        delattr(module, name)
sys.modules.update(dict.fromkeys(POSIX_MODULES))
builtins.__import__ = importing
sys.addaudithook(audit)
