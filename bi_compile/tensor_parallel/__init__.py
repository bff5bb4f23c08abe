"""A tensor-parallel plan under which every sum stays on one rank."""

import collections
import re
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor.parallel import ParallelStyle

_FOR_EACH_HEAD = "replicated_with_grad_allreduce"  # transformers' name for the style of a norm such as `q_norm`
# Their blocks mix no columns between the first layers and the last. Gemma 3n's, for one, take a mean there.
_PAIRED = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "gemma3_text", "granite")


def tensor_parallel_plan(model: nn.Module, mesh: "DeviceMesh") -> dict[str, "ParallelStyle"]:
    """A plan for `parallelize_module` whose results and gradients have the single-device bits on any number of ranks.

    Each `nn.Linear` and `nn.Embedding` is sharded by its output columns, which are then gathered. Within an attention
    or feed-forward block of a Llama-like model they stay sharded up to its last layer, if the heads divide evenly.
    Tied weights and all other layers stay whole on every rank.
    """
    from torch.distributed.tensor import Shard

    from bi_compile.tensor_parallel import updates
    from bi_compile.tensor_parallel.styles import Columns, ForEachHead, Gathered

    if not isinstance(model, nn.Module):
        raise TypeError(f"tensor_parallel_plan takes a torch.nn.Module, not a {type(model).__name__}")
    if getattr(mesh, "ndim", None) != 1:
        raise ValueError('tensor_parallel_plan takes a DeviceMesh of one dimension, such as mesh["tp"]')
    updates.serve(mesh)
    uses = collections.Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    layers = {
        name
        for name, module in model.named_modules()
        if type(module) in (nn.Linear, nn.Embedding) and all(uses[id(each)] == 1 for each in module.parameters())
    }
    plan: dict[str, ParallelStyle] = {name: Gathered() for name in sorted(layers)}
    within_a_block: dict[str, Any] = {
        "colwise": Columns,
        "rowwise": lambda: Gathered(input_layouts=Shard(-1)),
        _FOR_EACH_HEAD: ForEachHead,
    }
    paired = getattr(getattr(model, "config", None), "model_type", None) in _PAIRED
    usual = (getattr(model, "tp_plan", None) or {}) if paired else {}
    for prefix, block in model.named_modules():
        parts = {f"{prefix}.{name}": part for name, part in block.named_children() if list(part.parameters())}
        roles = {name: usual.get(re.sub(r"\.\d+(?=\.)", ".*", name), "") for name in parts}
        known = all(
            role in within_a_block and (name in layers or role == _FOR_EACH_HEAD) for name, role in roles.items()
        )
        widths = [parts[name].out_features for name, role in roles.items() if known and role == "colwise"]
        unit = getattr(block, "head_dim", 1) * mesh.size()
        if widths and "rowwise" in roles.values() and all(width % unit == 0 for width in widths):
            plan |= {name: within_a_block[role]() for name, role in roles.items()}
    return plan
