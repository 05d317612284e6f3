"""Finds the headers and libraries of a user's own build of llama.cpp, and compiles the tap program against them."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import psutil

from logitproof.engines.programs import split_command
from logitproof.errors import InputError
from logitproof.formats.files import replacing, sha256_text
from logitproof.formats.hashes import content_hash
from logitproof.progress import progress_bar

_SOURCE = Path(__file__).with_name("tap_program.cpp")
_LINKED = ("llama", "ggml", "ggml-base")
LIBRARY = re.compile(r"(lib)?(llama|ggml(-[\w-]+)?)(\.\d+)*\.(so|dylib|dll|a)(\.\d+)*")
"""Matches the file of one of llama.cpp's libraries, on any system."""
_LIBRARY_FOLDERS = (".", "lib", "lib64", "bin", "bin/Release", "src", "ggml/src", "ggml/src/*")
_APPLE_FRAMEWORKS = ("Accelerate", "Foundation", "Metal", "MetalKit")


@dataclass(frozen=True)
class Build:
    headers: tuple[Path, ...]
    """The folders that hold the headers."""
    libraries: tuple[Path, ...]

    @property
    def folders(self) -> list[Path]:
        return list(dict.fromkeys(each.parent for each in self.libraries))

    def tap_program(self) -> Path:
        """Returns the program that runs this build, which is compiled once for each state of the build."""
        compiler = split_command(os.environ.get("CXX") or "c++")
        headers = [path for folder in self.headers for name in ("llama.h", "ggml*.h") for path in folder.glob(name)]
        hashes = (f"{path.name} {content_hash(path)}" for path in (_SOURCE, *sorted(headers), *self.libraries))
        name = sha256_text(" ".join([*compiler, *hashes]))[:16] + (".exe" if psutil.WINDOWS else "")
        program = platformdirs.user_cache_path("logitproof") / "taps" / name
        if not program.is_file():
            if not shutil.which(compiler[0]):
                raise InputError(f"judging a build of llama.cpp needs a C++ compiler, and {compiler[0]} was not found")
            with (
                replacing(program) as scratch,
                progress_bar("Compiling the program that reads llama.cpp's tensors", None),
            ):
                command = [*compiler, "-std=c++17", "-O1", *(f"-I{each}" for each in self.headers), str(_SOURCE)]
                done = subprocess.run(
                    [*command, "-o", scratch, *self._linking()], capture_output=True, errors="replace"
                )
                if done.returncode:
                    said = next((line for line in done.stderr.splitlines() if re.search("error|undefined", line)), "")
                    raise InputError(
                        f"the program that reads llama.cpp's tensors does not compile against this build: {said}"
                    )
        return program

    def _linking(self) -> list[str]:
        archives = [str(each) for each in self.libraries if each.suffix == ".a"]
        shared = [*(f"-L{each}" for each in self.folders), *(f"-l{name}" for name in _LINKED)]
        if psutil.MACOS:
            # Apple's linker knows none of the GNU options, and searches archives in any order by itself.
            frameworks = [word for name in _APPLE_FRAMEWORKS for word in ("-framework", name)]
            return [*archives, *frameworks] if archives else shared
        if archives:
            system = [] if psutil.WINDOWS else ["-ldl"]
            return ["-Wl,--start-group", *archives, "-Wl,--end-group", "-fopenmp", "-pthread", *system]
        # The build's own C++ library may be newer than this compiler's, and is found when the program starts.
        return shared if psutil.WINDOWS else ["-Wl,--allow-shlib-undefined,--no-as-needed", *shared]


def find_build(folder: Path) -> Build:
    """Takes an installation, a checkout with one build in it, that build's folder, or the `bin` of either."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    folder = folder.resolve()
    roots = [folder, folder.parent] if folder.name in _LIBRARY_FOLDERS else [folder]
    builds = [root for root in roots if _libraries(root)][:1] or [
        root for root in folder.glob("*/") if _libraries(root)
    ]
    if not builds:
        raise InputError(f"{folder}: it holds no libllama; give the folder in which llama.cpp was built or installed")
    if len(builds) > 1:
        raise InputError(f"{folder}: it holds several builds; give one of {', '.join(sorted(x.name for x in builds))}")
    # CMake remembers where the source of a build is.
    caches = (each / "CMakeCache.txt" for each in (builds[0], builds[0].parent))
    settings = b"".join(each.read_bytes() for each in caches if each.is_file())
    sources = [Path(os.fsdecode(each)) for each in re.findall(rb"CMAKE_HOME_DIRECTORY:INTERNAL=([^\r\n]*)", settings)]
    for root in (builds[0], *sources, *builds[0].parents[:2]):
        headers = tuple(each for each in (root / "include", root / "ggml" / "include") if each.is_dir())
        if all(any((each / name).is_file() for each in headers) for name in ("llama.h", "ggml.h")):
            return Build(headers, _libraries(builds[0]))
    raise InputError(
        f"{folder}: it lacks include/llama.h, as a download of programs does; start its llama-server instead"
    )


def _libraries(root: Path) -> tuple[Path, ...]:
    """Returns the shared libraries, or else the static ones, or none if there is no libllama."""
    found = [
        path for name in _LIBRARY_FOLDERS for path in sorted(root.glob(f"{name}/*")) if LIBRARY.fullmatch(path.name)
    ]
    for is_static in (False, True):
        own = [path for path in found if path.is_file() and (path.suffix == ".a") == is_static]
        if any(path.name.removeprefix("lib").startswith("llama.") for path in own):
            return tuple(own)
    return ()
