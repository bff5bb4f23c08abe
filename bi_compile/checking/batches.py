"""The arguments of a call, from which samples and tokens can be taken."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.runtime.private.core import pytree
from bi_compile.kernels.runtime.private.dynamo import ORIGINAL_MODULE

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
        values = [leaf.value for leaf in self.rows([*range(self.size)]).leaves]
        given = pytree.tree_unflatten(values, self.structure)
        args = [given.pop(key) for key in list(given) if isinstance(key, int)]
        return fn(*args, **given)

    def rows(self, places: list[int]) -> "Batch":
        leaves = [leaf._replace(value=_take(leaf.value, leaf.dim, places)) for leaf in self.leaves]
        return Batch(leaves, self.structure, len(places))

    @functools.cached_property
    def mask(self) -> Tensor | None:
        """[batch, tokens], and true for a real token. None for a mask of any other kind."""
        for value, name, dim in self.leaves:
            if name == MASK and dim is not None and isinstance(value, Tensor) and value.ndim == 2:
                return value.movedim(dim, 0).cpu() != 0 if ((value == 0) | (value == 1)).all() else None
        return None

    @property
    def has_tokens(self) -> bool:
        """Whether an input besides the mask is as long as the mask."""
        return any(leaf.name != MASK and self._token_dim(leaf) is not None for leaf in self.leaves)

    @property
    def unsplit(self) -> list[str]:
        return [leaf.name for leaf in self.leaves if leaf.dim is None and getattr(leaf.value, "ndim", 0) > 0]

    def tokens(self, places: list[int], pads: list[int], fillers: Mapping[int, Any]) -> "Batch":
        """The tokens at `places`, of which those numbered in `pads` become padding."""
        leaves = []
        for number, leaf in enumerate(self.leaves):
            if (dim := self._token_dim(leaf)) is not None:
                leaf = leaf._replace(value=_take(leaf.value, dim, places))
                if pads and number in fillers:
                    leaf.value.detach().movedim((leaf.dim, dim), (0, 1))[:, pads] = fillers[number]
            leaves.append(leaf)
        return Batch(leaves, self.structure, self.size)

    def fillers(self, pad_token: int) -> dict[int, Any]:
        """For each leaf, what the batch's own padding holds, or else something unlike its tokens."""
        found: dict[int, Any] = {}
        for number, leaf in enumerate(self.leaves):
            if self.mask is None or leaf.dim is None or (dim := self._token_dim(leaf)) is None:
                continue
            if not self.mask.all():
                row, place = (~self.mask).nonzero()[0].tolist()
                found[number] = leaf.value.detach().movedim((leaf.dim, dim), (0, 1))[row, place]
            elif leaf.name in (MASK, "input_ids"):
                found[number] = 0 if leaf.name == MASK else pad_token
            elif leaf.value.is_floating_point():
                found[number] = leaf.value.detach().abs().max() + 1
        return found

    def _token_dim(self, leaf: Leaf) -> int | None:
        """The first or else the last dimension but the batch's, if it is as long as the mask."""
        if self.mask is None or not isinstance(leaf.value, Tensor) or leaf.name.startswith(("decoder_", "pixel_")):
            return None
        if leaf.value.ndim < 2 or (leaf.dim is None and not leaf.name.endswith("_ids")):  # all may share positions
            return None
        dims = [dim for dim in range(leaf.value.ndim) if dim != (leaf.dim or 0) % leaf.value.ndim]
        return next((dim for dim in (dims[0], dims[-1]) if leaf.value.shape[dim] == self.mask.shape[1]), None)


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
        order = sorted(range(value.ndim), key=lambda each: -value.stride()[each])  # which stock kernels follow
        taken = value.index_select(dim, torch.tensor(places, device=value.device)).permute(order).contiguous()
        return taken.permute([order.index(each) for each in range(value.ndim)])
    return [value[place] for place in places] if isinstance(value, list) else value.take(places, dim)


def _parameter_names(fn: Any) -> dict[int, str]:
    fn = getattr(fn, ORIGINAL_MODULE, fn)
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(fn, "forward", fn)).parameters.values()
        return {place: each.name for place, each in enumerate(parameters) if each.kind <= each.POSITIONAL_OR_KEYWORD}
    return {}
