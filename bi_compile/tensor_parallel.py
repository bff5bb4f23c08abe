"""A tensor-parallel plan under which every sum stays on one rank."""

import collections
import re
from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor.parallel import ParallelStyle

_FOR_EACH_HEAD = "replicated_with_grad_allreduce"  # transformers' name for the style of a norm such as `q_norm`


def tensor_parallel_plan(model: nn.Module, mesh: "DeviceMesh") -> dict[str, "ParallelStyle"]:
    """A plan for `parallelize_module` whose forward pass has the single-device bits on any number of ranks.

    Each `nn.Linear` and `nn.Embedding` is sharded by its output columns, which are then gathered. Within an attention
    or feed-forward block of a transformers model they stay sharded up to its last layer, if the heads divide evenly.
    Tied weights and all other layers stay whole on every rank.
    """
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, SequenceParallel

    if not isinstance(model, nn.Module):
        raise TypeError(f"tensor_parallel_plan takes a torch.nn.Module, not a {type(model).__name__}")
    if getattr(mesh, "ndim", None) != 1:
        raise ValueError('tensor_parallel_plan takes a DeviceMesh of one dimension, such as mesh["tp"]')
    uses = collections.Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    layers = {
        name
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, nn.Embedding) and all(uses[id(each)] == 1 for each in module.parameters())
    }
    plan: dict[str, ParallelStyle] = {name: ColwiseParallel(output_layouts=Replicate()) for name in sorted(layers)}
    within_a_block = {
        "colwise": ColwiseParallel,
        "rowwise": lambda: ColwiseParallel(input_layouts=Shard(-1), output_layouts=Replicate()),
        _FOR_EACH_HEAD: lambda: SequenceParallel(sequence_dim=0, use_local_output=True),
    }
    usual = getattr(model, "tp_plan", None) or {}
    for prefix, block in model.named_modules():
        parts = {f"{prefix}.{name}": part for name, part in block.named_children() if list(part.parameters())}
        roles = {name: usual.get(re.sub(r"\.\d+(?=\.)", ".*", name), "") for name in parts}
        known = all(
            role in within_a_block and (name in layers or role == _FOR_EACH_HEAD) for name, role in roles.items()
        )
        widths = [parts[name].out_features for name, role in roles.items() if known and role == "colwise"]
        if widths and "rowwise" in roles.values() and _divides(block, widths, mesh.size()):
            plan |= {name: within_a_block[role]() for name, role in roles.items()}
    return plan


def _divides(block: nn.Module, widths: list[int], ranks: int) -> bool:
    head = getattr(block, "head_dim", 0 if "Attention" in type(block).__name__ else 1)
    return bool(head) and not list(block.parameters(recurse=False)) and all(x % (head * ranks) == 0 for x in widths)
