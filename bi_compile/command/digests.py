"""Digests of a model's tensors, and of what each of its layers takes and returns."""

import collections
import contextlib
import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bi_compile.command import WrongCall
from bi_compile.command.records import Call
from bi_compile.command.scoring import Inputs, Scores
from bi_compile.eager import set_batch_invariant_mode
from bi_compile.quantization.models import plain_parts


def digest(tensors: Iterable[Tensor], earlier: str = "") -> str:
    """Of the bits, whatever the shapes. All NaNs count as one value."""
    state = hashlib.sha256(earlier.encode())
    with set_batch_invariant_mode(False):
        for tensor in tensors:
            values = tensor.detach().cpu().reshape(-1)
            data = torch.empty_like(values, memory_format=torch.contiguous_format).copy_(values).view(torch.uint8)
            data.view(-1, values.itemsize)[values.isnan()] = 255
            state.update(data.numpy().data)
    return state.hexdigest()[:16]


def of_tensors(model: nn.Module) -> tuple[dict[str, str], dict[str, str]]:
    """The weights and the buffers. Only the state dict has the scales of bitsandbytes."""
    buffers = {name: digest([x]) for name, x in model.named_buffers(remove_duplicate=False)}
    weights = {name: x for name, x in model.state_dict().items() if isinstance(x, Tensor) and name not in buffers}
    return {name: digest(plain_parts(x)) for name, x in weights.items()}, buffers


@torch.no_grad()
def of_results(model: nn.Module, batches: list[Inputs]) -> tuple[dict[str, str], list[Call]]:
    """The outputs and the calls. Each digest covers all samples, and a layer that runs twice in one has two calls."""
    outputs: dict[str, str] = {}
    calls: dict[tuple[str, int], Call] = {}
    counts: collections.Counter[str] = collections.Counter()
    entered: list[str] = []

    def before(_: nn.Module, args: Any, kwargs: Any) -> None:
        entered.append(digest([*_tensors((args, kwargs))][:1]))  # the form of a mask follows the release

    def after(name: str, _: nn.Module, __: Any, result: Any) -> None:
        counts[name] += 1
        call = calls.setdefault((name, counts[name]), Call(layer=name, input="", output=""))
        call["input"] = digest([], call["input"] + entered.pop())
        call["output"] = digest(_tensors(result), call["output"])

    has_numbers = False
    with contextlib.ExitStack() as hooks:
        for name, module in [*model.named_modules()][1:]:
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(functools.partial(after, name)))
        for inputs in batches:
            counts.clear()
            scores = Scores(model)(**inputs)
            outputs |= {name: digest([x], outputs.get(name, "")) for name, x in scores.items()}
            has_numbers |= any(not x.isnan().all() for x in [*scores.values()][:1])
    if not has_numbers:
        raise WrongCall("the model's results are all NaN, which shows nothing. Try --dtype float32.")
    return outputs, [*calls.values()]


def _tensors(value: Any) -> Iterator[Tensor]:
    """Not those of a cache."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(each)
