"""Every kernel that takes plain addresses starts here, so that a call's launches can be recorded and started again."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

Start = Callable[[], object]
# From a queue and the address of each tensor, or 0 for None. A queue is a GPU's stream, or a number of threads.
Bind = Callable[..., Sequence[Start]]
Tensors = Sequence[Tensor | None]
MOST_BINDINGS = 2**14

# What has been launched, while it is set. None stands for a launch that cannot be started again.
recording: contextvars.ContextVar[list[tuple[Bind, Tensors] | None] | None] = contextvars.ContextVar(
    "recording", default=None
)


def launch(bind: Bind, queue: int, tensors: Tensors) -> None:
    if (launches := recording.get()) is not None:
        launches.append((bind, tensors))
    for start in bind(queue, *[0 if x is None else x.data_ptr() for x in tensors]):
        start()


@functools.lru_cache(MOST_BINDINGS)
def remembered(bind: Bind, *queue_and_addresses: Any) -> Sequence[Start]:
    """PyTorch's allocator gives a model's calls the same addresses again and again. No tensor is kept."""
    return bind(*queue_and_addresses)
