"""Finds the blocks that a model repeats, which can all share one graph."""

from collections.abc import Hashable, Iterator

from torch import nn


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """None unless they are most of the model, since the rest is not compiled with them."""
    blocks = _blocks_in(model)
    return blocks if 2 * size_of(nn.ModuleList(blocks)) >= size_of(model) else []


def size_of(module: nn.Module) -> int:
    """The number of its innermost layers, which the time to compile it follows."""
    return sum(next(each.children(), None) is None for each in module.modules())


def kind_of(module: nn.Module) -> Hashable:
    return type(module).__qualname__, *((name, tuple(x.shape), x.dtype) for name, x in module.named_parameters())


def _blocks_in(module: nn.Module) -> list[nn.Module]:
    members = [*_members(module)] if isinstance(module, nn.ModuleList | nn.Sequential) else []
    if len(set(map(kind_of, members))) < len(members):
        return members
    inner = [block for child in module.children() for block in _blocks_in(child)]
    share_classes = len(members) == 1 or len(set(map(type, members))) < len(members)
    return members if isinstance(module, nn.ModuleList) and share_classes and not inner else inner


def _members(container: nn.Module) -> Iterator[nn.Module]:
    """Except for PyTorch's single layers, which have nothing to fuse."""
    for child in container.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _members(child)
        elif next(child.children(), None) is not None or not type(child).__module__.startswith("torch.nn."):
            yield child
