"""An operator that marks a scheme which mixes rows. The audit refuses it like any other, in both executors."""

import torch
from torch import Tensor


@torch.library.custom_op("quantization::dynamic_scale_for_a_whole_tensor", mutates_args=())
def dynamic_scale_for_a_whole_tensor(x: Tensor) -> Tensor:
    return x.clone()


dynamic_scale_for_a_whole_tensor.register_fake(torch.empty_like)
dynamic_scale_for_a_whole_tensor.register_autograd(lambda _, gradient: gradient)
