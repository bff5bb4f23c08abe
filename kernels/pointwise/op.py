"""Operators that change no value, and only steer code generation. passes/inductor/lowerings.py says how."""

import torch

from bi_compile.kernels.runtime.library import define

_POINTWISE = (torch.Tag.pointwise,)
round_to_dtype = define("round_to_dtype(Tensor x) -> Tensor", torch.clone, torch.empty_like, _POINTWISE)
no_constant_fold = define("no_constant_fold(Tensor x) -> Tensor", torch.clone, torch.empty_like, _POINTWISE)
realize = define("realize(Tensor x) -> Tensor", torch.clone, torch.empty_like)
torch.library.register_autograd(realize, lambda _, gradient: gradient)
