"""Covers the jobs of a transformers `Trainer`, such as TRL's: its models, and its loss, clipping and optimizer too."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from bi_compile.eager import running
from bi_compile.wrapping.compiler import AROUND_THE_MODEL, Compiler
from bi_compile.wrapping.other_libraries import home

_JOBS = "train", "evaluate", "predict"


def is_trainer(candidate: object) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def wrap(trainer: Any, compiler: Compiler) -> None:
    from bi_compile import wrapping  # which imports this module

    if trainer.args.torch_compile:
        raise ValueError("torch_compile=True would compile stock kernels. Pass compile=True to wrap instead.")
    cover: Callable[..., Any] = functools.partial(wrapping.wrap, **compiler.__getstate__())
    for model in _models(trainer):
        cover(model)
    _remove_ours(trainer)
    for name in _JOBS:
        vars(trainer)[name] = _covered(getattr(trainer, name), trainer, compiler)
    if trainer.model_init is not None:  # then each `train` starts with a new model
        make = trainer.call_model_init
        trainer.call_model_init = functools.wraps(make)(lambda *args, **kwargs: cover(make(*args, **kwargs)))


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
    for name in [name for name, value in vars(trainer).items() if home(value) == __name__]:
        vars(trainer)[name] = vars(trainer)[name].__wrapped__


def _covered(job: Callable[..., Any], trainer: Any, compiler: Compiler) -> Callable[..., Any]:
    """A trainer's own draws, such as its shuffles, belong to no sample."""

    @functools.wraps(job)
    def run(*args: Any, **kwargs: Any) -> Any:
        with running(compiler.settings(owner=trainer, warns_of_draws=False, **AROUND_THE_MODEL)):
            return job(*args, **kwargs)

    return run
