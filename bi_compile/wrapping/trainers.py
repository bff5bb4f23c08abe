"""Covers the jobs of a transformers `Trainer`, such as TRL's: its models, and its loss, clipping and optimizer too."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from bi_compile.eager import running
from bi_compile.wrapping.compiler import AROUND_THE_MODEL, Compiler

_JOBS = "train", "evaluate", "predict"


def is_trainer(candidate: object) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def wrap(trainer: Any, compiler: Compiler) -> None:
    if trainer.args.torch_compile:
        raise ValueError("torch_compile=True would compile stock kernels. Pass compile=True to wrap instead.")
    for model in _models(trainer):
        _wrapped(model, compiler)
    _remove_ours(trainer)
    vars(trainer).update({name: _Job(getattr(trainer, name), compiler) for name in _JOBS})
    trainer.call_model_init = _NewModel(trainer.call_model_init, compiler)


def unwrap(trainer: Any) -> None:
    from bi_compile import wrapping

    _remove_ours(trainer)
    for model in _models(trainer):
        wrapping.unwrap(model)


def _models(trainer: Any) -> list[nn.Module]:
    """With TRL's reference and reward models, and without the DistributedDataParallel around any of them."""
    held = [each for value in vars(trainer).values() for each in (value if type(value) is list else [value])]
    modules = [*dict.fromkeys(each for each in held if isinstance(each, nn.Module) and any(each.children()))]
    return [each for each in modules if each is trainer.model or trainer.model not in each.modules()]


def _remove_ours(trainer: Any) -> None:
    for name, method in [each for each in vars(trainer).items() if isinstance(each[1], _Job)]:
        vars(trainer)[name] = method.stock


@dataclasses.dataclass
class _Job:
    """No closure, which a copy of the trainer would share. The trainer's own draws belong to no sample."""

    stock: Callable[..., Any]
    compiler: Compiler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with running(self.compiler.settings(warns_of_draws=False, **AROUND_THE_MODEL)):
            return self.stock(*args, **kwargs)


class _NewModel(_Job):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _wrapped(self.stock(*args, **kwargs), self.compiler)


def _wrapped(model: nn.Module, compiler: Compiler) -> nn.Module:
    from bi_compile import wrapping  # which imports this module

    return wrapping.wrap(model, **compiler.__getstate__())
