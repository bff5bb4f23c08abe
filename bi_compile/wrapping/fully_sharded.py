"""FSDP2's hooks cannot be traced. So each unit is a graph, and the code around units runs in the eager executor."""

import sys

import torch
from torch import nn


def is_unit(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def units_inside(module: nn.Module) -> list[nn.Module]:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    return [each for each in module.modules() if each is not module and is_unit(each)]
