"""Compiles the C++ kernels on first use, into Inductor's cache folder."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from bi_compile.kernels.runtime.caches import use_private_caches
from bi_compile.kernels.runtime.forking import end_threads_before_a_fork
from bi_compile.kernels.runtime.waits import waiting

SOURCES = Path(__file__).parents[1]
FLAGS = ["-std=c++17", "-O2", "-pipe", "-shared", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi"]
VECTOR_FLAGS = {
    "AVX512": ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"],
    "AVX2": ["-mavx2", "-mfma"],
}


@functools.cache
def load(name: str, capability: str | None = None, generated: str = "", built_for: int = 1) -> ctypes.CDLL:
    """The library built from `name`.cpp, for this processor or for one of PyTorch's CPU capabilities.

    `generated` is the text of the header generated.h, and `built_for` is BUILT_FOR in storage.h.
    """
    compiler = shlex.split(os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++"))
    vector_flags = VECTOR_FLAGS.get(capability or torch.backends.cpu.get_cpu_capability(), [])
    command = [*compiler, *FLAGS, *vector_flags, *_thread_flags(), f"-DBUILT_FOR={built_for}"]
    source = SOURCES / f"{name}.cpp"
    digest = hashlib.sha256(repr((command, generated, platform.machine(), platform.libc_ver())).encode())
    for path in (source, *sorted(SOURCES.glob("*/*.h"))):
        digest.update(path.read_bytes())
    library = use_private_caches() / f"bi_compile-{source.parent.name}-{digest.hexdigest()[:32]}.so"
    if not _is_whole(library):
        with waiting(f"Building a CPU kernel ({source.parent.name})", kernels=1):
            _compile([*command, str(source)], library, generated)
    end_threads_before_a_fork()
    return ctypes.CDLL(str(library))


def _thread_flags() -> list[str]:
    """OpenMP, from the runtime that PyTorch has loaded already, so that both use one pool of threads."""
    if sys.platform != "darwin":
        return ["-fopenmp"]
    return ["-Xpreprocessor", "-fopenmp", "-undefined", "dynamic_lookup"]


def _is_whole(library: Path) -> bool:
    """A library ends with its own checksum: loading a truncated one would kill the process."""
    try:
        content = library.read_bytes()
    except FileNotFoundError:
        return False
    return hashlib.sha256(content[:-32]).digest() == content[-32:] or (sys.platform == "darwin" and bool(content))


def _compile(command: list[str], library: Path, generated: str) -> None:
    """Build beside `library` and rename, so that processes that race each other never see half a file."""
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder) / library.name
        try:
            (Path(folder) / "generated.h").write_text(generated, encoding="utf-8")
            subprocess.run([*command, "-I", folder, "-o", str(built)], check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise RuntimeError(
                "bi_compile could not build its CPU kernels. They need room on the disk, and GCC 9 or Clang 10 or "
                "newer with OpenMP; set CXX to choose one.\n"
                f"  {shlex.join(command)}\n{getattr(error, 'stderr', None) or error}"
            ) from error
        if sys.platform != "darwin":  # there, a signature covers the whole file
            content = built.read_bytes()
            built.write_bytes(content + hashlib.sha256(content).digest())
        built.chmod(0o755)
        built.replace(library)
