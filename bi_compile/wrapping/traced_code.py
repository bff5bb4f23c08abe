"""Tells whose code Dynamo has traced."""

import sys
import sysconfig
import types

from bi_compile.kernels.runtime.private import dynamo

_LIBRARIES = {
    "torch",
    "transformers",
    "peft",
    "accelerate",
    "bi_compile",
    "bitsandbytes",
    "torchao",
    "compressed_tensors",
}


def traced_code() -> list[tuple[types.CodeType, str | None]]:
    """Each with the name of its module if that is Python's or a known library's, and else with None."""
    files = {getattr(each, "__dict__", {}).get("__file__"): name for name, each in reversed(sys.modules.copy().items())}
    homes = [(code, files.get(code.co_filename, "")) for code in dynamo.traced_code()]
    return [(code, home if _is_known(home.partition(".")[0], code.co_filename) else None) for code, home in homes]


def _is_known(package: str, file: str) -> bool:
    """A user's own package may be called `kernels`, or hide a module of Python."""
    if package == "kernels":
        return "use_kernel_forward_from_hub" in dir(sys.modules.get(package))
    if package in sys.stdlib_module_names:
        return file.startswith(sysconfig.get_path("stdlib"))
    return package in _LIBRARIES or file.startswith("<frozen ")
