"""Runs a program for a GPU without one: `python tests/mock_cuda/__init__.py PROGRAM.py`. It needs torch for CUDA 13.

Kernels are planned, compiled and launched as on an H200, but compute nothing. That shows the host's path and its time.
The program calls `trust_all_tiles` first. PyTorch's own scans and sorts may never end.
"""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch


def is_possible():
    return sys.platform == "linux" and (torch.version.cuda or "").startswith("13.") and not torch.cuda.is_available()


def environment(folder):
    """Builds the library there. Each function of the driver that cuda.cpp lacks does nothing."""
    packages = [Path(importlib.util.find_spec(name).origin).parents[1] for name in ("torch", "triton")]
    headers = packages[0] / "nvidia/cu13/include", packages[1] / "triton/backends/nvidia/include"
    names = set(re.findall(r"\bcu[A-Z]\w+", (headers[0] / "cuda.h").read_text()))
    rest, library = Path(folder, "rest.cpp"), Path(folder, "libcuda.so.1")
    rest.write_text("".join(f'extern "C" __attribute__((weak)) int {name}() {{ return 0; }}\n' for name in names))
    flags = "-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *(f"-I{each}" for each in headers)
    subprocess.run(["g++", *flags, Path(__file__).with_name("cuda.cpp"), rest, "-ldl", "-o", library], check=True)
    ours = {"LD_PRELOAD": library, "PYTHONPATH": Path(__file__).parents[1], "TRITON_INTERPRET": 0}
    ours |= dict.fromkeys(("TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), folder)
    return os.environ | {name: str(value) for name, value in ours.items()} | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}


def trust_all_tiles():
    """The check before a tile's first use would find that it computes nothing."""
    from bi_compile.kernels.runtime import first_use

    first_use._checked = lambda *_: True


def launches_of(call):
    """The name and the numbers of each of Triton's launches."""
    take = ctypes.CDLL("libcuda.so.1").take_launches
    take.restype = ctypes.c_char_p
    take()
    call()
    return [(name, [*map(int, numbers)]) for name, *numbers in map(str.split, take().decode().splitlines())]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(subprocess.run([sys.executable, *sys.argv[1:]], env=environment(temporary)).returncode)
