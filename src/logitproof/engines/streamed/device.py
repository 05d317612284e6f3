"""Says where our PyTorch arithmetic runs, in which precision, and within which memory budget."""

import ctypes
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import psutil
import torch

from logitproof.engines.cores import usable_cores
from logitproof.errors import InputError
from logitproof.formats.sizes import format_size

# On a CPU: compiled kernels, the allocator's slack, and the libraries that afterwards draw and log the result.
_CPU_RESERVE = 250_000_000
# On a card: CUDA's context, and cuBLAS's workspace.
_CUDA_CONTEXT, _CUDA_WORKSPACE = 700_000_000, 200_000_000
JITTER = 20_000_000
"""A process's own size varies by about this much from one start to the next."""

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def _reusing_freed_memory() -> Iterator[None]:
    """glibc would hand each tile's tensors back to the system, and a fifth of the time would go to page faults."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
    try:
        yield
    finally:
        # With the other threshold, the most that glibc's own adjustment reaches.
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)


class Device:
    def __init__(self, name: str, *, tf32: bool = False, memory: int | None = None) -> None:
        """`memory` is the budget of the whole process on a CPU, and of the card on a GPU."""
        if not (found := re.fullmatch(r"cpu|cuda(?::(\d{1,2}))?", name)):
            raise InputError(f"unknown device {name!r}; choose cpu, cuda or cuda:N")
        self.is_cuda, index = name != "cpu", int(found[1] or 0)
        self._tf32, self.memory = tf32, memory
        if self.is_cuda and index >= (cards := torch.cuda.device_count()):
            reason = f"PyTorch sees {cards} CUDA GPUs" if torch.version.cuda else "this build of PyTorch has no CUDA"
            raise InputError(f"there is no GPU for the device {name}: {reason}. Nothing was run; try the device cpu")
        if tf32 and not self.is_cuda:
            raise InputError("TF32 needs the device cuda")
        self.place = torch.device("cuda", index) if self.is_cuda else torch.device("cpu")
        # On a CPU, a matrix and a tile of these sizes stay in the last cache, and malloc reuses their memory.
        self.matrix_elements, self.tile_rows = (2**26, 16384) if self.is_cuda else (2**22, 1024)

    @property
    def name(self) -> str:
        return str(torch.cuda.get_device_name(self.place)) if self.is_cuda else "cpu"

    def overhead(self) -> int:
        """Returns the part of the budget that weights and activations cannot use."""
        if self.is_cuda:
            return int(torch.cuda.memory_reserved(self.place)) + _CUDA_CONTEXT + _CUDA_WORKSPACE
        return psutil.Process().memory_info().rss + _CPU_RESERVE

    @cached_property
    def budget(self) -> int:
        if self.memory:
            return self.memory
        if self.is_cuda:
            return int(torch.cuda.mem_get_info(self.place)[0] * 0.9)
        return self.overhead() + psutil.virtual_memory().available // 2

    def too_small(self, work: str, needed: int) -> InputError:
        """Makes the error for a piece of work that needs so many bytes besides the overhead."""
        given, least = format_size(self.budget), format_size(self.overhead() + needed + JITTER)
        return InputError(f"a memory budget of {given} is too small: {work} needs {least}")

    def peak(self) -> int:
        """Returns the most bytes that PyTorch has held on the card, or that the whole process has held on the CPU."""
        if self.is_cuda:
            return int(torch.cuda.max_memory_reserved(self.place))
        if sys.platform == "linux":
            # Linux's ru_maxrss would count what the parent held, too.
            return 1024 * int(re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())[0])
        if sys.platform == "win32":
            return psutil.Process().memory_info().peak_wset
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    @contextmanager
    def computing(self, *, gradients: bool = False) -> Iterator[None]:
        """Sets PyTorch's global switches, whatever the caller had made of them, and puts them back."""
        switch = torch.backends.cuda.matmul if self.is_cuda else torch.backends.mkldnn.matmul
        with ExitStack() as stack, torch.inference_mode(not gradients), torch.autocast(self.place.type, enabled=False):
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "tf32" if self._tf32 else "ieee"
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(min(usable_cores(), torch.get_num_threads()))
            if self.is_cuda:
                total, limit = torch.cuda.mem_get_info(self.place)[1], torch.cuda.set_per_process_memory_fraction
                stack.callback(limit, torch.cuda.get_per_process_memory_fraction(self.place), self.place)
                stack.callback(torch.cuda.empty_cache)
                limit(min(1.0, (self.budget - _CUDA_CONTEXT) / total), self.place)
                torch.cuda.reset_peak_memory_stats(self.place)
            elif platform.libc_ver()[0] == "glibc":
                stack.enter_context(_reusing_freed_memory())
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise InputError("the GPU ran out of memory; give a budget below what is free on it") from error
