"""Operators that only steer code generation. passes/inductor/lowerings.py says how for those that change no value."""

import torch

from bi_compile.kernels.runtime.library import define, like_first

_POINTWISE = (torch.Tag.pointwise,)
round_to_dtype = define("round_to_dtype(Tensor x) -> Tensor", torch.empty_like, tags=_POINTWISE)(torch.clone)
no_constant_fold = define("no_constant_fold(Tensor x) -> Tensor", torch.empty_like, tags=_POINTWISE)(torch.clone)
realize = define("realize(Tensor x) -> Tensor", torch.empty_like)(torch.clone)
# A copy by a kernel that does not start early. So it, and any kernel behind it, finds all earlier work finished.
fence = define("fence(Tensor x) -> Tensor", torch.empty_like)(torch.clone)
torch.library.register_autograd(realize, lambda _, gradient: gradient)


@define("(Tensor x, str name, int[] before, Tensor[] after) -> Tensor", like_first)
def special_function(x: torch.Tensor, name: str, before: list[int], after: list[torch.Tensor]) -> torch.Tensor:
    """PyTorch's eager kernel for a function of `torch.special`, with other operands around `x` that are no larger."""
    return getattr(torch.special, name)(*before, x, *after, out=torch.empty_like(x))
