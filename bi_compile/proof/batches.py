"""The arguments of a call, from which samples and tokens can be taken."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

BatchDims = int | tuple[int | None, ...] | Mapping[int | str, int | None]
MASK = "attention_mask"


class Leaf(NamedTuple):
    value: Any
    name: str  # of the parameter, or of the innermost dict entry
    dim: int | None  # of the batch


@dataclasses.dataclass
class Batch:
    leaves: list[Leaf]
    structure: pytree.TreeSpec
    size: int

    @classmethod
    def of(cls, fn: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], batch_dims: BatchDims) -> "Batch":
        default, named = _spelled_out(batch_dims, len(args), kwargs)
        given = {key: _plain(value) for key, value in (*enumerate(args), *kwargs.items())}
        found, structure = pytree.tree_flatten_with_path(given, is_leaf=_is_texts)
        names, leaves, size = _parameter_names(fn), [], None
        for path, value in found:
            keys = [entry.key for entry in path if isinstance(entry, pytree.MappingKey)]
            dim = named.get(keys[0], default)
            length = _length(value, dim)
            size = length if size is None else size
            if keys[0] in named and length not in (None, size):
                raise ValueError(f"batch_dims gives argument {keys[0]!r} {length} samples, and an earlier one {size}")
            is_batched = dim is not None and length is not None and length == size
            leaves.append(Leaf(value, str(names.get(keys[-1], keys[-1])), dim if is_batched else None))
        if not size:
            raise ValueError(f"no argument is a tensor or a list of strings with samples at batch_dims={batch_dims!r}")
        return cls(leaves, structure, size)

    def call(self, fn: Callable[..., Any]) -> Any:
        """With copies of the samples, which `fn` may change."""
        values = [x.clone() if dim is not None and isinstance(x, Tensor) else x for x, _, dim in self.leaves]
        given = pytree.tree_unflatten(values, self.structure)
        args = [given.pop(key) for key in list(given) if isinstance(key, int)]
        return fn(*args, **given)

    def rows(self, places: list[int]) -> "Batch":
        leaves = [leaf._replace(value=_take(leaf.value, leaf.dim, places)) for leaf in self.leaves]
        return Batch(leaves, self.structure, len(places))

    @property
    def mask(self) -> Tensor | None:
        """[batch, tokens], and true for a real token."""
        for value, name, dim in self.leaves:
            if name == MASK and dim is not None and isinstance(value, Tensor) and value.ndim == 2:
                return value.movedim(dim, 0).cpu() != 0
        return None

    def tokens(self, places: list[int], pads: list[int], fillers: Mapping[str, Any]) -> "Batch":
        """The tokens at `places`, of which those numbered in `pads` become padding."""
        leaves = []
        for leaf in self.leaves:
            if (dim := self._token_dim(leaf)) is not None:
                leaf = leaf._replace(value=_take(leaf.value, dim, places))
                if pads and leaf.name in fillers:
                    leaf.value.movedim(dim, 0)[pads] = fillers[leaf.name]
            leaves.append(leaf)
        return Batch(leaves, self.structure, self.size)

    def fillers(self) -> dict[str, Any]:
        """What the batch's own padding holds, for each input that has one number for a token."""
        found: dict[str, Any] = {MASK: 0}
        if self.mask is not None and not self.mask.all():
            for leaf in self.leaves:
                if leaf.dim is not None and self._token_dim(leaf) is not None and leaf.value.ndim == 2:
                    found[leaf.name] = leaf.value.detach().movedim(leaf.dim, 0).cpu()[~self.mask][0].item()
        return found

    def _token_dim(self, leaf: Leaf) -> int | None:
        """The first dimension but the batch's, if it is as long as the mask. An input of a decoder has its own."""
        if self.mask is None or not isinstance(leaf.value, Tensor) or leaf.name.startswith("decoder_"):
            return None
        if leaf.dim is None and not leaf.name.endswith("_ids"):  # positions may be one row for all samples
            return None
        dim = int((leaf.dim or 0) % max(leaf.value.ndim, 1) == 0)
        return dim if leaf.value.ndim > dim and leaf.value.shape[dim] == self.mask.shape[1] else None


def _spelled_out(batch_dims: Any, count: int, kwargs: Mapping[str, Any]) -> tuple[int, dict[Any, int | None]]:
    """The dimension of the arguments that are not named, and that of each one that is."""
    if isinstance(batch_dims, int):
        return batch_dims, {}
    if not isinstance(batch_dims, tuple | list | Mapping):
        raise TypeError(f"batch_dims must be an int, a tuple or a dict, not {batch_dims!r}")
    if not isinstance(batch_dims, Mapping) and len(batch_dims) != count:
        raise ValueError(f"batch_dims has {len(batch_dims)} entries for {count} positional arguments")
    named = dict(batch_dims if isinstance(batch_dims, Mapping) else enumerate(batch_dims))
    for key, dim in named.items():
        if (key not in kwargs and key not in range(count)) or not isinstance(dim, int | None):
            raise ValueError(f"batch_dims must give an argument's place or name an int or None, not {key!r}: {dim!r}")
    return 0, named


def _plain(value: Any) -> Any:
    """A tokenizer's batch is a mapping that pytree does not open."""
    return dict(value) if isinstance(value, Mapping) and pytree.tree_is_leaf(value) else value


def _is_texts(value: Any) -> bool:
    """A list of strings, or of pairs of them."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(text, str) for text in pytree.tree_leaves(value))


def _length(value: Any, dim: int | None) -> int | None:
    if dim is None or not (_is_texts(value) or hasattr(value, "shape")):
        return None
    return len(value) if isinstance(value, list) else value.shape[dim] if -value.ndim <= dim < value.ndim else None


def _take(value: Any, dim: int | None, places: list[int]) -> Any:
    if dim is None:
        return value
    if isinstance(value, Tensor):
        return value.index_select(dim, torch.tensor(places, device=value.device))
    return [value[place] for place in places] if isinstance(value, list) else value.take(places, dim)


def _parameter_names(fn: Any) -> dict[int, str]:
    fn = getattr(fn, "_orig_mod", fn)
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(fn, "forward", fn)).parameters.values()
        return {place: each.name for place, each in enumerate(parameters) if each.kind <= each.POSITIONAL_OR_KEYWORD}
    return {}
