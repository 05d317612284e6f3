import subprocess
import sys

# The structure is ggml's `ggml_backend_reg`: a version, four functions and a context.
WITH_METAL = """
from ctypes import *
from logitproof.engines.llamacpp.library import ggml, registry, start_on_the_cpu

name = create_string_buffer(b"MTL")
functions = [CFUNCTYPE(c_size_t, c_void_p)(lambda _, answer=answer: answer) for answer in (addressof(name), 0)]
registry.ggml_backend_register(metal := (c_void_p * 6)(2, *(cast(each, c_void_p) for each in functions)))
for _ in range(2):
    count = registry.ggml_backend_reg_count()
    print(*(ggml.ggml_backend_reg_name(registry.ggml_backend_reg_get(each)).decode() for each in range(count)))
    start_on_the_cpu()
"""


def test_the_pinned_build_keeps_only_its_cpu_backend():
    printed = subprocess.run([sys.executable, "-c", WITH_METAL], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines()[0].endswith("CPU MTL")
    assert printed.splitlines()[1] == "CPU"
