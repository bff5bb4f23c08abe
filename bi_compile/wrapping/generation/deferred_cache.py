"""The cache that `generate` returns. The fast loop's pages are gone by then, and few callers read it."""

import functools
from collections.abc import Callable
from typing import Any

_DEFERRED = "_bi_compile_deferred"


def deferred(cache: Any, fill: Callable[[Any], None]) -> Any:
    """Like the empty `cache`, which `fill` is given at the first use. From then on it is of that class again."""
    stand_in = object.__new__(_deferring(cache.__class__))
    vars(stand_in)[_DEFERRED] = cache, fill
    return stand_in


@functools.cache
def _deferring(kind: Any) -> Any:
    def become_real(self: Any) -> None:
        cache, fill = vars(self)[_DEFERRED]
        fill(cache)
        self.__class__, self.__dict__ = kind, vars(cache)

    def get_attribute(self: Any, name: str) -> Any:
        if name not in vars(vars(self)[_DEFERRED][0]):
            raise AttributeError(name)
        become_real(self)
        return getattr(self, name)

    def reduce(self: Any, protocol: int) -> Any:
        become_real(self)
        return self.__reduce_ex__(protocol)

    return type(kind.__name__, (kind,), {"__getattr__": get_attribute, "__reduce_ex__": reduce})
