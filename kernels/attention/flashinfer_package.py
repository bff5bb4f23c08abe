"""Imports FlashInfer on request, if its version and its cache can be trusted."""

import functools
import re
from pathlib import Path
from typing import Any

from bi_compile.kernels.attention.flashinfer_op import EngineError
from bi_compile.kernels.runtime.caches import fault_of

OLDEST, FIRST_UNKNOWN = (0, 7, 8), (0, 8)


@functools.cache
def package() -> Any:
    remedy = f"pip install 'flashinfer-python>={_dotted(OLDEST)},<{_dotted(FIRST_UNKNOWN)}'"
    try:
        import flashinfer
    except Exception as error:
        raise EngineError(f"FlashInfer could not be imported ({error}). Run {remedy}.") from None
    version = str(getattr(flashinfer, "__version__", "of no version"))
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version)[:3])) < FIRST_UNKNOWN:
        raise EngineError(f"FlashInfer {version} is not supported. Run {remedy}.")
    _require_private(flashinfer.jit.env.FLASHINFER_JIT_DIR, flashinfer.jit.env.FLASHINFER_GEN_SRC_DIR)
    return flashinfer


def _require_private(*caches: Path) -> None:
    """FlashInfer fixes its folders on import."""
    for cache in caches:
        if fault := fault_of(cache):
            raise EngineError(
                f"FlashInfer keeps compiled code in {cache}, but {fault}. "
                "Set FLASHINFER_WORKSPACE_BASE to a folder of your own."
            )


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
