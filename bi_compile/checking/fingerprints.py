"""What the bits depend on."""

import importlib.metadata
import platform

import torch

from bi_compile.kernels.runtime.library import ARITHMETIC
from bi_compile.options import Options
from bi_compile.passes.rules.precision import tf32_allowed


def fingerprint(
    device: torch.device | str | None = None, *, attention: str | None = None, portable: bool = False
) -> dict[str, object]:
    """Two machines with equal fingerprints should give equal bits for one model and dtype.

    `device` is by default the GPU if there is one. `attention` and `portable` are the backend's options, if they are
    passed. What does not reach the bits on that device is None, as the whole machine is if they are portable.
    """
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    engine = Options.parse(
        None, {"portable": portable} | ({} if attention is None else {"attention": attention})
    ).attention
    on_gpu, on_cpu = (device.type == "cuda" and not portable), (device.type != "cuda" and not portable)
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "arithmetic": ARITHMETIC,
        "torch": str(torch.__version__),
        "triton": _triton() if on_gpu else None,
        "transformers": _version("transformers"),
        "device": torch.cuda.get_device_name(device) if on_gpu else processor if on_cpu else None,
        "libc": (" ".join(platform.libc_ver()).strip() or platform.system()) if on_cpu else None,
        "engine": engine,
        "flashinfer": _version("flashinfer-python") if on_gpu and engine == "flashinfer" else None,
        "tf32": on_gpu and tf32_allowed(),
    }


def _triton() -> str | None:
    from bi_compile.passes.inductor.math_library import foreign_math_library  # it loads Inductor

    library = foreign_math_library()
    return _version("triton") if library is None else f"{_version('triton')} with libdevice {library}"


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
