"""How many of one sample's last logits change with the way in which the Llama computes them."""

import itertools
from typing import Any

import torch
from torch import Tensor

from benchmarks import models
from benchmarks.processes import side_by_side
from benchmarks.timing import Row
from benchmarks.workloads import BACKENDS

LENGTH = 300
# The batch size, the pads on the left, and the length of a static cache from which the last token is decoded.
WAYS = {
    "alone": (1, 0, None),
    "in a batch of 32": (32, 0, None),
    "after 37 pads": (1, 37, None),
    "decoded from a static cache": (1, 0, 1024),
}


def _decoded(model: Any, run: models.Run, inputs: dict[str, Tensor], capacity: int) -> Tensor:
    mask = torch.nn.functional.pad(inputs.pop("attention_mask"), (0, capacity - LENGTH))
    cache = models.static_cache(model, 1, capacity)
    for part in (slice(0, LENGTH - 1), slice(LENGTH - 1, LENGTH)):
        step = {name: x[:, part].clone() for name, x in inputs.items()}
        logits = run(**step, attention_mask=mask, past_key_values=cache, logits_to_keep=1).logits
    return logits


@torch.no_grad()
def _last_logits(way: str, backend: str) -> list[int]:
    (batch, padding, capacity), model = WAYS[way], models.build("llama", torch.bfloat16, "cuda")
    ids, run = (
        models.tokens(model, batch, padding + LENGTH),
        torch.compile(model, backend=backend, fullgraph=True, dynamic=False),
    )
    ids[-1, padding:] = torch.arange(LENGTH) * 401
    inputs = models.left_padded(ids, torch.full((batch,), padding))
    logits = (
        _decoded(model, run, inputs, capacity) if capacity else run(**inputs, use_cache=False, logits_to_keep=1).logits
    )
    return logits[-1, -1].view(torch.int16).tolist()


def measure() -> list[Row]:
    jobs = list(itertools.product(WAYS, BACKENDS.values()))
    bits = dict(zip(jobs, map(torch.tensor, side_by_side(_last_logits, jobs, len(jobs))), strict=True))
    return [
        {"computed": way} | {who: int((bits[way, each] != bits["alone", each]).sum()) for who, each in BACKENDS.items()}
        for way in [*WAYS][1:]
    ]
