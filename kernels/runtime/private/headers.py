"""Inductor precompiles its C++ headers outside its cache folder, and also for code that it has built already."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from bi_compile.kernels.runtime.private.core import patched


def precompiling_only_for_builds() -> contextlib.AbstractContextManager[None]:
    """Or each new container would wait for the headers, however warm its cache. Only speed depends on this."""
    from torch._inductor import codecache

    stock: Any = getattr(codecache, "_precompile_header", None)

    def precompile_header(*args: Any, **kwargs: Any) -> Any:
        source = sys._getframe(1).f_locals.get("main_path")
        return None if source and Path(source).with_suffix(".so").exists() else stock(*args, **kwargs)

    return patched([(codecache, "_precompile_header", precompile_header)] if stock else [])
