"""`sample` beside FlashInfer's sampler and a sort in PyTorch, on float32 logits."""

import functools
import importlib.util

import torch
from torch import Tensor

from benchmarks.timing import Row, captured, microseconds
from benchmarks.turns import Job, Measure
from bi_compile import sample

VOCABULARY = 128256
FILTERS = {"top-k 50, top-p 0.9": (50, 0.9), "top-p 0.9": (0, 0.9), "none": (0, 1.0)}
DEVIATIONS = {"peaked": 4, "flat": 1}  # of the logits


def ours(logits: Tensor, top_k: int, top_p: float, keys: Tensor) -> Tensor:
    return sample(logits, seed=keys, position=keys, top_k=top_k, top_p=top_p)


def by_flashinfer(logits: Tensor, top_k: int, top_p: float, keys: Tensor) -> Tensor:
    from flashinfer import sampling

    if top_k:
        return sampling.top_k_top_p_sampling_from_logits(logits, top_k=top_k, top_p=top_p, seed=1, offset=0)
    if top_p < 1:
        return sampling.top_p_sampling_from_probs(sampling.softmax(logits), top_p=top_p, seed=1, offset=0)
    return sampling.sampling_from_logits(logits, seed=1, offset=0)


def by_sorting(logits: Tensor, top_k: int, top_p: float, keys: Tensor) -> Tensor:
    if not top_k and top_p == 1:
        return torch.multinomial(logits.softmax(-1), 1)
    ordered, indices = logits.sort(descending=True)
    shares = ordered[:, : top_k or None].softmax(-1)
    return indices.gather(1, torch.multinomial(shares * (shares.cumsum(-1) - shares < top_p), 1))


def _prepare(name: str, deviation: int, batch: int) -> Measure:
    torch.manual_seed(0)
    samplers = [ours, by_sorting] + [by_flashinfer] * bool(importlib.util.find_spec("flashinfer"))
    logits, keys = deviation * torch.randn(batch, VOCABULARY, device="cuda"), torch.arange(batch, device="cuda")
    steps = [captured(functools.partial(sampler, logits, *FILTERS[name], keys)) for sampler in samplers]

    def measure() -> list[Row]:
        times = zip(("ours, µs", "PyTorch, µs", "FlashInfer, µs"), microseconds(steps, rounds=60), strict=False)
        return [dict(times)]

    return measure


JOBS: dict[str, Job] = {
    f"{name}, {logits}, batch {batch}": functools.partial(_prepare, name, deviation, batch)
    for logits, deviation in DEVIATIONS.items()
    for name, (_, top_p) in FILTERS.items()
    for batch in (1, 64)
    if logits == "peaked" or top_p < 1
}
