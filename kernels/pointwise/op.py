"""Operators that only steer code generation. passes/inductor/lowerings.py says how for those that change no value."""

import torch

from bi_compile.kernels.runtime.library import define, like_first

_POINTWISE = (torch.Tag.pointwise,)
round_to_dtype = define("round_to_dtype(Tensor x) -> Tensor", torch.empty_like, tags=_POINTWISE)(torch.clone)
no_constant_fold = define("no_constant_fold(Tensor x) -> Tensor", torch.empty_like, tags=_POINTWISE)(torch.clone)
realize = define("realize(Tensor x) -> Tensor", torch.empty_like)(torch.clone)
torch.library.register_autograd(realize, lambda _, gradient: gradient)


@define("(Tensor x, str name) -> Tensor", like_first)
def special_function(x: torch.Tensor, name: str) -> torch.Tensor:
    """PyTorch's eager kernel for a function of `torch.special`, where Inductor would generate another."""
    return getattr(torch.special, name)(x, out=torch.empty_like(x))
