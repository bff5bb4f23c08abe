"""Operators that change no value, and only steer code generation. passes/inductor/lowerings.py says how."""

import torch

from bi_compile.kernels.runtime.library import define

_POINTWISE = (torch.Tag.pointwise,)
round_to_dtype = define("round_to_dtype(Tensor x) -> Tensor", torch.empty_like, tags=_POINTWISE)(torch.clone)
no_constant_fold = define("no_constant_fold(Tensor x) -> Tensor", torch.empty_like, tags=_POINTWISE)(torch.clone)
realize = define("realize(Tensor x) -> Tensor", torch.empty_like)(torch.clone)
torch.library.register_autograd(realize, lambda _, gradient: gradient)
