"""Lets one graph serve a single row and several: which sizes are the batch, and what is traced for PyTorch's code."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from bi_compile.kernels.runtime.private import dispatcher, size_one
from bi_compile.kernels.runtime.private.core import schema, suggest_memory_format, tree_leaves
from bi_compile.passes.rules.attention import scaled_dot_product_attention
from bi_compile.passes.rules.convolutions import memory_format_of
from bi_compile.wrapping.hugging_face.paged import PagedMask

aten = torch.ops.aten
Call = tuple[Callable[..., Any], Any, dict[str, Any]]  # a function, its arguments and its keywords
_POSITIONS = "position_embeddings", "position_ids"
_DISTANCES = "position_bias", "encoder_decoder_position_bias", "relative_pos", "relative_position_embeddings"
_BY_HEAD = size_one.name_of("alibi")  # its first dimension counts the heads of all rows


def single_batch(call: Call) -> int | None:
    """A packed step always has one row, and its tokens are its batch. A single tile has a graph of its own."""
    batch, has_tiles = (0, False) if (paged := pages_in(call)) is None else (1, paged.tiles is not None)
    return batch if _first_sizes(call)[batch : batch + 1] == (1,) and not has_tiles else None


def _first_sizes(call: Call) -> tuple[int, ...]:
    return next((x.shape for x in tree_leaves(call) if isinstance(x, Tensor) and x.ndim), ())


def pages_in(call: Any) -> PagedMask | None:
    return next((each for each in tree_leaves(call) if isinstance(each, PagedMask)), None)


def batch_dimensions(call: Call, model: object, has_positions: bool) -> size_one.BatchOf | None:
    """If the call has a single row, which dimension of each input would grow with more."""
    batch, shared = single_batch(call), [*map(size_one.name_of, _shared_by_rows(call, has_positions))]
    if batch is None and not (_first_sizes(call)[1:-1] == (1,) and _puts_the_length_first(model)):
        return None

    def batch_of(name: str, sizes: Sequence[int]) -> int | None:
        dim = batch if batch is not None else 1 if len(sizes) == 3 else 0  # [length, batch, width], or a padding mask
        return dim if (sizes[dim] == 1 or _BY_HEAD in name) and not any(each in name for each in shared) else None

    return batch_of


def _puts_the_length_first(model: object) -> bool:
    return isinstance(model, nn.Module) and any(getattr(x, "batch_first", None) is False for x in model.modules())


def _shared_by_rows(call: Call, has_positions: bool) -> tuple[str | int, ...]:
    """A decoder that has a mask may work out positions for each row. A block's call may lie inside another."""
    function, args, kwargs = call
    keywords = args[-1] if args and isinstance(args[-1], dict) else kwargs
    has_own = has_positions or ("past_key_values" in keywords and keywords.get("attention_mask", ...) is not None)
    places: list[int] = []
    with contextlib.suppress(ValueError):  # a builtin has no signature
        places = [place for place, name in enumerate(inspect.signature(function).parameters) if name in _DISTANCES]
    return *_DISTANCES, *places, *(() if has_own else _POSITIONS)


@contextlib.contextmanager
def served(by_dynamo: bool) -> Iterator[None]:
    """For Dynamo's trace, or for the backend's."""
    from bi_compile.passes.inductor.driver import intercepting  # which imports Inductor

    rules = _FOR_DYNAMO if by_dynamo else _ALWAYS
    convolutions = size_one.laying_out_convolutions(memory_format_of)
    with size_one.without_guards(), size_one.without_logging_errors(), convolutions, intercepting(rules):
        yield


def _attention(q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For Dynamo's fake call, laid out as in the eager executor. PyTorch's would guard on sizes, to choose a kernel."""
    out = scaled_dot_product_attention(q, *args, **kwargs)
    has_dense_rows = q.ndim < 3 or statically_known_true(q.stride(-2) == q.shape[-1])
    return out.clone(memory_format=torch.contiguous_format) if has_dense_rows else out


def _linear(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """For Dynamo's fake call too. PyTorch's would ask whether `x` is contiguous, and its result is so either way."""
    dense = x.contiguous() if size_one.has_symbols(x) else x
    return dispatcher.composite_kernel(aten.linear.default)(None, dense, *args, **kwargs)


def _squeeze(operator: Any, x: Tensor, dim: Any = None) -> Tensor:
    """Its general path keeps a dimension, and so is wrong for a size of 1. This comparison adds the guard."""
    dims = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    ones = {each % x.ndim for each in dims if x.ndim and x.shape[each] == 1}
    sizes, strides = ([each[place] for place in range(x.ndim) if place not in ones] for each in (x.shape, x.stride()))
    return operator(x, sizes, strides)


def _reshape(x: Tensor, shape: Any) -> Tensor:
    """PyTorch's asks a tensor that is not contiguous for its sizes of 1, even if its shape is to stay."""
    changed = [new for new, old in zip(shape, x.shape, strict=False) if not statically_known_true(new == old)]
    stays = not changed or (len(changed) == 1 and statically_known_true((changed[0] == -1) & (x.numel() > 0)))
    if len(shape) == x.ndim and stays and x.layout is torch.strided:
        return aten.alias.default(x)
    if size_one.has_symbols(x):
        return size_one.reshape(x, shape)
    return dispatcher.composite_kernel(aten.reshape.default)(None, x, shape)


def _flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """PyTorch's calls its own reshape."""
    are_dims = all(-x.ndim <= each < x.ndim for each in (start_dim, end_dim))
    if are_dims and size_one.has_symbols(x) and (first := start_dim % x.ndim) < (last := end_dim % x.ndim):
        return size_one.reshape(x, [*x.shape[:first], math.prod(x.shape[first : last + 1]), *x.shape[last + 1 :]])
    return dispatcher.composite_kernel(aten.flatten.using_ints)(None, x, start_dim, end_dim)


def _repeat(x: Tensor, counts: Any) -> Tensor:
    """The gradient of PyTorch's asks which counts are 1. This one takes the same sums, and does not ask."""
    if (new := len(counts) - x.ndim) < 0 or any(count < 0 for count in counts):
        raise RuntimeError("PyTorch's own repeat says what is wrong, when the call is traced again.")
    pairs = [*zip(counts[new:], x.shape, strict=True)]
    spread = x[(None, slice(None)) * x.ndim].expand([each for pair in pairs for each in pair])
    x = spread.clone(memory_format=torch.contiguous_format).view([count * size for count, size in pairs])
    for count in reversed(counts[:new]):
        x = x.expand(count, *x.shape).clone(memory_format=torch.contiguous_format)
    return x


def _to(operator: Any, *args: Any, **kwargs: Any) -> Tensor:
    """PyTorch's asks for the sizes of 1, to learn whether `x` has the memory format already."""
    named = dict(zip((each.name for each in schema(operator).arguments), args, strict=False)) | kwargs
    x, memory_format = named.pop("self"), named.pop("memory_format", None)
    converted = dispatcher.composite_kernel(operator)(None, x, **named)
    if memory_format in (None, torch.preserve_format) or (converted is x and suggest_memory_format(x) == memory_format):
        return converted
    return converted.clone(memory_format=memory_format)


_ALWAYS: dict[Any, Callable[..., Tensor]] = {aten.reshape.default: _reshape, aten.flatten.using_ints: _flatten}
_ALWAYS[aten.repeat.default] = _repeat
_ALWAYS |= {each: functools.partial(_to, each) for each in (aten.to.dtype, aten.to.device, aten.to.dtype_layout)}
_FOR_DYNAMO = (
    _ALWAYS
    | {aten.scaled_dot_product_attention.default: _attention, aten.linear.default: _linear}
    | {
        getattr(packet, overload): functools.partial(_squeeze, strided)
        for packet, strided in (
            (aten.squeeze, Tensor.as_strided),
            (aten.squeeze_, Tensor.as_strided_),
            (aten.squeeze_copy, torch.as_strided_copy),
        )
        for overload in ("default", "dim", "dims")
    }
)
