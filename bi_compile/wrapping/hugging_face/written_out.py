"""Tells whether a model's own attention function is the one that `paged_written_out_attention` computes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bi_compile.kernels.attention.paged_op import NO_WINDOW
from bi_compile.kernels.attention.written_out_op import TYPES, paged_written_out_attention
from bi_compile.kernels.runtime.private.dispatcher import RecordingMode

aten = torch.ops.aten
KEYS = 160  # of the sample, which fill whole pages and more than one tile
_MOVES = aten.clone, aten._unsafe_view, aten.cat


def settings_of(module: Any, q: Tensor, named: dict[str, Any]) -> tuple[Any, ...]:
    """The operator's last arguments, from those of the model's function."""
    scale = named.get("scaling")
    return q.shape[-1] ** -0.5 if scale is None else scale, named.get("softcap"), getattr(module, "sinks", None)


def is_ours(function: Callable[..., Any], heads: list[Tensor], page: int, *settings: Any) -> bool:
    """In the eager executor. `function` takes q, k and v like `heads`, and a mask.

    It must take the operator's steps and no other, so that large scores hold no surprise, and match on a sample.
    """
    (scale, cap, sinks), dtype, device = settings, heads[0].dtype, heads[0].device
    if dtype not in TYPES or any(x.dtype != dtype for x in (*heads, *[sinks] * (sinks is not None))):
        return False
    draw, places = np.random.default_rng(0), torch.arange(KEYS, device=device)
    values = (draw.normal(0, 2, (1, x.shape[1], KEYS, x.shape[3])) for x in heads)
    q, k, v = (torch.from_numpy(x * (abs(x) > 0.05)).to(dtype).to(device) for x in values)  # zeros move the anchors
    mask = q.new_zeros(1, 1, KEYS, KEYS).masked_fill(places > places[:, None], torch.finfo(dtype).min)
    with _Steps(dtype) as watch:
        want = function(q, k, v, mask)[0][0]
    steps = [(aten.bmm,), (aten.mul, scale), *[(aten.div, cap), (aten.tanh,), (aten.mul, cap)] * (cap is not None)]
    steps += [(aten.add,), *[(aten.max,), (aten.sub,)] * (sinks is not None), (aten._softmax,), (aten.bmm,)]
    if watch.steps != steps or want.dtype != dtype:
        return False
    pages = [x[0].transpose(0, 1).unflatten(0, (-1, page)).contiguous() for x in (k, v)]
    for count in (KEYS, 1):
        requests = places[None, : KEYS // page], places.new_tensor([0, count]), places.new_tensor([KEYS])
        got = paged_written_out_attention(q[0, :, -count:].transpose(0, 1), *pages, *requests, NO_WINDOW, *settings)
        if not torch.equal(*(x.contiguous().view(torch.uint8) for x in (got, want[-count:]))):
            return False
    return True


class _Steps(RecordingMode):
    """Notes each operator that computes, with its factor or divisor, and each conversion to a third type."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtypes = dtype, torch.float32
        self.steps: list[tuple[Any, ...]] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = operator.overloadpacket, operator(*args, **(kwargs or {}))
        if not (operator.is_view or name in _MOVES or (name is aten._to_copy and result.dtype in self.dtypes)):
            numbers = [x for x in args if not isinstance(x, Tensor)] if torch.Tag.pointwise in operator.tags else []
            self.steps.append((name, *numbers, *(kwargs or {}).values()))
        return result
