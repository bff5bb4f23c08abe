"""FSDP2's hooks cannot be traced. So only a unit's `forward` is a graph, and the rest runs in the eager executor."""

import sys

from torch import nn


def is_unit(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def innermost_units(module: nn.Module) -> list[nn.Module]:
    """Inside `module`."""
    return [unit for child in module.children() for unit in innermost_units(child) or [child] * is_unit(child)]
