"""What has to be there before the executor runs. The C++ kernels that a model is sure to need are built meanwhile."""

import functools
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch import nn

from bi_compile.eager import registration
from bi_compile.kernels.pointwise.cpu import interpreter
from bi_compile.kernels.pointwise.printing import cpp_definition
from bi_compile.kernels.runtime import cpp
from bi_compile.kernels.runtime.caches import use_private_caches
from bi_compile.kernels.runtime.library import accumulator_type
from bi_compile.kernels.runtime.waits import waiting

_prepared: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def prepare_for(owner: object) -> None:
    """`owner` may be a model. A build's error is dropped, since the call that needs the kernel meets it again."""
    if id(owner) in _prepared:
        return
    builds = [*_cpu_builds(owner)] if isinstance(owner, nn.Module) else []
    if builds:
        use_private_caches()
    with waiting("Building CPU kernels" if builds else "Starting the eager executor"), ThreadPoolExecutor() as threads:
        for build in builds:
            threads.submit(build)
        registration.install()
    _prepared[id(owner)] = owner


def _cpu_builds(model: nn.Module) -> Iterator[Callable[[], object]]:
    weight = next((x for x in model.parameters() if x.ndim > 1 and x.dtype in cpp.FLOATS), None)
    if weight is not None and weight.is_cpu:
        yield functools.partial(interpreter, accumulator_type(weight.dtype))
        yield functools.partial(cpp.library, "matmul/cpu", weight.dtype)
        if any("Attention" in type(module).__name__ for module in model.modules()):
            yield functools.partial(cpp.library, "attention/cpu_forward", weight.dtype, cpp_definition("log"))
