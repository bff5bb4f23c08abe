"""Runs each step of a generator or a coroutine in a context, which its caller's code between the steps stays out of."""

import contextlib
import contextvars
import types
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from typing import Any

from bi_compile.kernels.runtime.private import eager

Context = Callable[[], contextlib.AbstractContextManager[Any]]


def covered(call: Callable[[], Any], context: Context, at_end: Callable[[], None] = lambda: None) -> Any:
    """The result of `call`, or one of the same kind if its work is still to come. `at_end` follows that work."""
    with context():
        result = call()
    return resumed(result, context, at_end)


def resumed(result: Any, context: Context, at_end: Callable[[], None] = lambda: None) -> Any:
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


class setting:
    """A context in which `variable` has `value`. It is entered for each block of each step, so it is no generator."""

    def __init__(self, variable: contextvars.ContextVar[Any], value: Any) -> None:
        self.variable, self.value = variable, value

    def __enter__(self) -> None:
        self.token = self.variable.set(self.value)

    def __exit__(self, *_: object) -> None:
        self.variable.reset(self.token)


class _Steps(Generator[Any, Any, Any]):
    def __init__(self, inner: Any, context: Context) -> None:
        self.inner, self.context = inner, context
        self.left_open: list[Any] = []  # the function modes that it is inside, between two steps

    def __await__(self) -> "_Steps":
        return self

    def send(self, value: Any) -> Any:
        return self._step(self.inner.send, value)

    def throw(self, *error: Any) -> Any:  # type: ignore[override]
        return self._step(self.inner.throw, *error)

    def close(self) -> None:
        self._step(self.inner.close)

    def _step(self, method: Callable[..., Any], *args: Any) -> Any:
        with self.context():
            before = eager.function_modes()
            while self.left_open:
                eager.push_function_mode(self.left_open.pop())
            try:
                return method(*args)
            finally:
                after = [eager.pop_function_mode() for _ in eager.function_modes()]
                self.left_open += [each for each in after if each not in before]
                for mode in before:
                    eager.push_function_mode(mode)


def _generator(steps: _Steps, at_end: Callable[[], None]) -> Generator[Any, Any, Any]:
    result = yield from steps
    at_end()
    return result


async def _coroutine(steps: _Steps, at_end: Callable[[], None]) -> Any:
    result = await steps
    at_end()
    return result


async def _async_generator(inner: Any, context: Context, at_end: Callable[[], None]) -> AsyncGenerator[Any, Any]:
    steps = _Steps(inner.asend(None), context)
    while True:
        try:
            item = await steps
        except StopAsyncIteration:
            break
        try:
            steps.inner = inner.asend((yield item))
        except GeneratorExit:
            steps.inner = inner.aclose()
            await steps
            raise
        except BaseException as error:
            steps.inner = inner.athrow(error)
    at_end()
