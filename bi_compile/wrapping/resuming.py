"""Runs each step of a generator or a coroutine in a context, which its caller's code between the steps stays out of."""

import contextlib
import contextvars
import types
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from typing import Any

Context = Callable[[], contextlib.AbstractContextManager[Any]]


def covered(call: Callable[[], Any], context: Context, at_end: Callable[[], None] = lambda: None) -> Any:
    """The result of `call`, or one of the same kind if its work is still to come. `at_end` follows that work."""
    with context():
        result = call()
    if isinstance(result, types.CoroutineType):
        return _coroutine(_Steps(result, context), at_end)
    if isinstance(result, types.AsyncGeneratorType):
        return _async_generator(result, context, at_end)
    if isinstance(result, types.GeneratorType):
        return _generator(_Steps(result, context), at_end)
    if isinstance(result, Iterator) and type(result).__module__ in ("builtins", "itertools"):  # such as a `map`
        return _generator(_Steps((item for item in result), context), at_end)
    at_end()
    return result


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class _Steps(Generator[Any, Any, Any]):
    def __init__(self, inner: Any, context: Context) -> None:
        self.inner, self.context = inner, context

    def __await__(self) -> "_Steps":
        return self

    def send(self, value: Any) -> Any:
        with self.context():
            return self.inner.send(value)

    def throw(self, *error: Any) -> Any:  # type: ignore[override]
        with self.context():
            return self.inner.throw(*error)

    def close(self) -> None:
        with self.context():
            self.inner.close()


def _generator(steps: _Steps, at_end: Callable[[], None]) -> Generator[Any, Any, Any]:
    result = yield from steps
    at_end()
    return result


async def _coroutine(steps: _Steps, at_end: Callable[[], None]) -> Any:
    result = await steps
    at_end()
    return result


async def _async_generator(inner: Any, context: Context, at_end: Callable[[], None]) -> AsyncGenerator[Any, Any]:
    step = inner.asend(None)
    while True:
        try:
            item = await _Steps(step, context)
        except StopAsyncIteration:
            break
        try:
            step = inner.asend((yield item))
        except GeneratorExit:
            await _Steps(inner.aclose(), context)
            raise
        except BaseException as error:
            step = inner.athrow(error)
    at_end()
