"""Holds Inductor's kernels to the math library that comes with Triton, as kernels/gpu/math_library.py does ours."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any
from unittest import mock

from torch._inductor import async_compile
from torch._inductor.runtime import hints
from torch.utils._triton import has_triton_package

from bi_compile.kernels.library import gpu

_KERNELS_TAKE_OPTIONS = "backend_options" in getattr(getattr(hints, "TritonMeta", None), "__annotations__", ())


def kernel_options() -> dict[str, Any]:
    """They are written into a kernel's source, so they also hold when it is built in a worker, or tuned later."""
    return {"backend_options": gpu("math_library").OPTIONS} if _KERNELS_TAKE_OPTIONS and has_triton_package() else {}


def foreign_math_library() -> str | None:
    """A digest of the library that the user has given Triton, if this torch release lets no kernel name its own."""
    if _KERNELS_TAKE_OPTIONS or not has_triton_package():
        return None
    from triton import knobs

    chosen = knobs.nvidia.libdevice_path
    return hashlib.sha256(Path(chosen).read_bytes()).hexdigest()[:12] if chosen else None


def leaving_the_process_its_library() -> contextlib.AbstractContextManager[Any]:
    """From torch 2.14 on, our settings would make the whole process take the math library of any CUDA toolkit."""
    return mock.patch.object(async_compile, "_set_triton_libdevice_path", lambda: None, create=True)
