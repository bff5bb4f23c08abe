"""Holds Inductor's kernels to the math library that comes with Triton, as kernels/runtime/math_library.py does ours."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

import torch

from bi_compile.kernels.runtime.private.core import has_triton_package, patched
from bi_compile.kernels.runtime.private.inductor import async_compile, hints

_KERNELS_TAKE_OPTIONS = "backend_options" in getattr(getattr(hints, "TritonMeta", None), "__annotations__", ())


def kernel_options() -> dict[str, Any]:
    """They are written into a kernel's source, so they also hold when it is built in a worker, or tuned later."""
    if not (_KERNELS_TAKE_OPTIONS and has_triton_package()):
        return {}
    from bi_compile.kernels.runtime.math_library import OPTIONS

    return {"backend_options": OPTIONS}


def foreign_math_library() -> str | None:
    """A digest of the library that the user has given Triton, if this torch release lets no kernel name its own."""
    if _KERNELS_TAKE_OPTIONS or not has_triton_package():
        return None
    from triton import knobs

    chosen = knobs.nvidia.libdevice_path
    return hashlib.sha256(Path(chosen).read_bytes()).hexdigest()[:12] if chosen else None


def leaving_the_process_its_library() -> contextlib.AbstractContextManager[Any]:
    """From torch 2.14 on, our settings would make the whole process take the math library of any CUDA toolkit."""
    switch = "_set_triton_libdevice_path"
    is_there = torch.__version__ >= "2.14" or hasattr(async_compile, switch)
    return patched([(async_compile, switch, lambda: None)] if is_there else [])
