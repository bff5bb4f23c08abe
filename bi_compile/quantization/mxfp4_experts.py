"""The experts of gpt-oss, with the tensors and the names of its checkpoint."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from bi_compile.kernels.quantized.weight import Format, Weight
from bi_compile.quantization import layers

MXFP4 = Format("e2m1", 1, 32)
PROJECTIONS = "gate_up_proj", "down_proj"


def project(x: Tensor, blocks: Tensor, scales: Tensor, ends: Tensor) -> Tensor:
    """`ends` are those of each expert's rows."""
    return layers.linear(x, Weight(blocks.flatten(2), scales), MXFP4, routes=ends, route="grouped")


class PackedExperts(nn.Module):
    _apply_gate: Any = GptOssExperts._apply_gate

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.alpha, self.limit, self.num_experts = stock.alpha, stock.limit, stock.num_experts
        for name in PROJECTIONS:
            experts, K, N = (dense := getattr(stock, name)).shape
            blocks = dense.new_empty(experts, N, K // MXFP4.group, MXFP4.group // 2, dtype=torch.uint8)
            setattr(self, f"{name}_blocks", nn.Parameter(blocks, requires_grad=False))
            setattr(self, f"{name}_scales", nn.Parameter(blocks.new_empty(blocks.shape[:-1]), requires_grad=False))
            setattr(self, f"{name}_bias", getattr(stock, f"{name}_bias"))

    def forward(self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
        tokens, chosen = router_indices.shape
        experts, order = router_indices.flatten().sort(stable=True)
        ends = (experts <= torch.arange(self.num_experts, device=experts.device)[:, None]).sum(1)
        inner = self._apply_gate(self._project("gate_up_proj", hidden_states[order // chosen], experts, ends))
        outputs = self._project("down_proj", inner, experts, ends)
        places = torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0], device=order.device))
        return (outputs[places].view(tokens, chosen, -1) * routing_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _project(self, name: str, x: Tensor, experts: Tensor, ends: Tensor) -> Tensor:
        blocks, scales, bias = (getattr(self, f"{name}_{part}") for part in ("blocks", "scales", "bias"))
        return project(x, blocks, scales, ends) + bias[experts].to(x.dtype)
