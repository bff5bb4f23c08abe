"""The steps in which Triton builds a kernel: its own start, the kernel's code, and the C stub that launches it."""

import contextlib
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.compiler import make_backend
from triton.runtime import cache, driver


class Build(NamedTuple):
    """A variant of a kernel that this process has not yet used. Any thread may take its steps."""

    key: Hashable
    name: str
    compile: Callable[[], Any]  # it gives the compiled kernel, which Triton then remembers
    source: Any

    @property
    def stub_follows_code(self) -> bool:
        """The compiler decides how a tensor descriptor is passed."""
        return "tensordesc" in str(self.source.signature)

    def make_stub(self, compiled: Any = None) -> None:
        """Into Triton's cache. Its launcher builds the stub first, and only then misses a kernel's metadata."""
        with contextlib.suppress(Exception):  # the launch will meet a real error again
            driver.active.launcher_cls(self.source, compiled.metadata if compiled else types.SimpleNamespace())


def is_unwatched(kernel: Any) -> bool:
    """The interpreter's kernels are never built."""
    return "_do_compile" not in vars(kernel) and hasattr(kernel, "_do_compile")


def watch(kernel: Any, on_miss: Callable[[Build], Any]) -> None:
    """`on_miss` returns the compiled kernel, or None, on which Triton launches nothing."""
    stock = type(kernel)._do_compile

    def do_compile(*args: Any, **kwargs: Any) -> Any:
        key, signature, device, constants, _options, attrs, *_ = args
        compile = functools.partial(stock, kernel, *args, **kwargs)
        source = kernel.ASTSource(kernel, signature, constants, attrs)
        return on_miss(Build((id(kernel), device, key), kernel.__name__, compile, source))

    kernel._do_compile = do_compile


def start_driver() -> None:
    """With an empty cache, this builds a C library."""
    driver.active.get_current_device()


def hash_triton() -> None:
    """Every kernel's cache key holds a hash of Triton's own files, some hundred megabytes."""
    cache.triton_key()


def toolchain() -> str:
    """What every kernel's cache key holds beside its own source and options."""
    backend = make_backend(driver.active.get_current_target())
    return repr((cache.triton_key(), backend.hash(), sorted(get_cache_invalidating_env_vars().items())))
