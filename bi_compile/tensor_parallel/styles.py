"""How a layer is sharded, so that each sum of its forward and backward passes stays on one rank."""

import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle


class Columns(ColwiseParallel):
    """Each rank computes some columns of the output, and in the backward pass some columns of the input's gradient."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if type(module) is nn.Linear and "forward" not in vars(module):
            vars(module)["forward"] = types.MethodType(forward, module)
        return super()._apply(module, device_mesh)


class Gathered(Columns):
    def __init__(self, **layouts: Any) -> None:
        super().__init__(output_layouts=Replicate(), **layouts)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        super()._apply(module, device_mesh).register_forward_hook(_copy_output)
        return module


class ForEachHead(ParallelStyle):
    """A norm that all heads share. Its weight's gradient is a sum over them, so in training a rank takes all."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def gather(module: nn.Module, inputs: Any) -> Any:
            return DTensor.from_local(inputs[0], device_mesh, [Shard(0)]).full_tensor() if _learns(module) else None

        def take_own(module: nn.Module, _: object, output: Tensor) -> Tensor:
            if not _learns(module):
                return output
            return DTensor.from_local(output, device_mesh).redistribute(placements=[Shard(0)]).to_local()

        module.register_forward_pre_hook(gather)
        module.register_forward_hook(take_own)
        return module


def _learns(module: nn.Module) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters())


def forward(self: Any, input: Tensor) -> Tensor:
    if not (torch.is_grad_enabled() and input.requires_grad):
        return nn.functional.linear(input, self.weight, self.bias)
    output = nn.functional.linear(input.detach(), self.weight, self.bias)
    return _InputGradient.apply(output, input, self.weight.detach())


class _InputGradient(torch.autograd.Function):
    """DTensor would add the ranks' partial sums. Here they trade their rows of the weight for columns instead."""

    @staticmethod
    def forward(context: Any, output: Tensor, input: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(weight)
        context.dtype = input.dtype
        return output.view_as(output)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Tensor, Tensor, None]:
        columns = context.saved_tensors[0].to(gradient.dtype).redistribute(placements=[Shard(1)])
        of_input = nn.functional.linear(gradient.redistribute(placements=[Replicate()]), columns.t())
        return gradient, of_input.to(context.dtype), None


def _copy_output(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    """Autograd forbids changing a DTensor's local view in place, as `ReLU(inplace=True)` would."""
    return output.clone()
