"""A graph's warnings are given when it runs, since Dynamo shares one graph among the models of a class."""

import contextvars
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bi_compile.errors import said_to, warn_once
from bi_compile.kernels.runtime.private import dynamo, eager

Condition = Callable[[Sequence[Any]], bool]  # of a graph's inputs

wrapped_model: contextvars.ContextVar[object] = contextvars.ContextVar("wrapped_model", default=None)


class Remarks:
    """What one graph has to say, once to each model that runs it."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        places = [place for place, x in enumerate(inputs) if isinstance(x, nn.Parameter)]
        self.parameters = places[:1] + places[-1:]  # two models may share their embeddings, or their head
        self.has_backward = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
        self.topics: dict[str, tuple[str, Condition | None]] = {}
        self.callers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def add(self, message: str, topic: str | None = None, applies: Condition | None = None) -> None:
        """A backward graph may be compiled late, and then speaks to the models whose forward pass has run."""
        topic = topic or message
        self.topics = {topic: (message, applies)} | self.topics  # a new one, as another thread may be reading
        for owner in list(self.callers.values()):
            eager.after_backward(functools.partial(self._tell, topic, owner))

    def attached_to(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._run, compiled) if self.topics or self.has_backward else compiled

    def _run(self, compiled: Callable[..., Any], *inputs: Any) -> Any:
        owner, *others = self._owners(inputs)
        if self.has_backward and id(owner) not in self.callers:
            self.callers[id(owner)] = owner
        for topic, (message, applies) in self.topics.items():
            if not all(topic in said_to(each) for each in (owner, *others)) and (applies is None or applies(inputs)):
                warn_once(message, owner, *others, topic=topic)
                if others:  # the function's graphs without parameters need not say it again
                    said_to(dynamo.running_function()).add(topic)
        return compiled(*inputs)

    def _owners(self, inputs: Sequence[Any]) -> list[object]:
        """The wrapped or compiled model, or else the one whose parameters these are, or else the compiled function."""
        if (model := wrapped_model.get()) is not None:
            return [model]
        function = dynamo.running_function()
        if isinstance(function, nn.Module) or not self.parameters:
            return [function]
        return [inputs[place] for place in self.parameters]

    def _tell(self, topic: str, owner: object) -> None:
        warn_once(self.topics[topic][0], owner, topic=topic)
