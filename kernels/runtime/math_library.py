"""The library from which Triton's kernels take functions such as `exp` and `erf`. Its releases differ in last bits.

Triton's choice is process-wide, and a stock compilation may switch it to a CUDA toolkit's. Our kernels name theirs.
"""

from pathlib import Path

import triton

BUNDLED = Path(triton.__file__).parent / "backends" / "nvidia" / "lib" / "libdevice.10.bc"
OPTIONS = {"extern_libs": (("libdevice", str(BUNDLED)),)}
