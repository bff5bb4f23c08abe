"""Draws a token for each row, in integers, so that no order of evaluation and no device can change it.

docs/sampling.md defines the mapping. This file is that definition in PyTorch; the GPU finds the same token unsorted.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.runtime.checks import require, same_device, shaped, typed
from bi_compile.kernels.runtime.library import define

INDEX_BITS = 24
WEIGHT_BITS = 38  # so that the weights of the largest vocabulary add up within int64
COLDEST = 1e-20  # a lower temperature counts as 0, since the division could overflow
LOG2_E = 1 / math.log(2)
POWER_SERIES = tuple(math.log(2) ** power / math.factorial(power) for power in range(6, -1, -1))  # of 2^x
_WORD = 2**32 - 1


class Settings(NamedTuple):
    """One value for each row: the first three in int64, the others in float32."""

    seed: Tensor
    position: Tensor
    top_k: Tensor
    temperature: Tensor
    top_p: Tensor
    min_p: Tensor


def _check(logits: Tensor, *values: Tensor) -> None:
    same_device(logits, *values)
    require(logits.dtype.is_floating_point, "logits to have a floating-point dtype")
    require(logits.ndim == 2 and 0 < logits.shape[1] <= 2**INDEX_BITS, "logits of shape [rows, 1 to 2**24 tokens]")
    for place, (name, x) in enumerate(zip(Settings._fields, values, strict=True)):
        typed(name, x, [torch.long if place < 3 else torch.float32])
        shaped(name, x, logits.shape[0])


def _empty_draw(logits: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return logits.new_empty(logits.shape[0], dtype=torch.long), logits.new_empty(logits.shape[0], dtype=torch.long)


@define(f"(Tensor logits, Tensor {', Tensor '.join(Settings._fields)}) -> (Tensor, Tensor)", _empty_draw, _check)
def draw(logits: Tensor, *values: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's token, and the lowest rank that top-k and top-p keep."""
    if not (logits.is_cuda and len(logits)):
        is_greedy = not (Settings(*values).temperature >= COLDEST).any()
        return _draw_greedily(logits) if is_greedy else draw_by_sorting(logits, Settings(*values))
    from bi_compile.kernels.runtime.chip import chip_of
    from bi_compile.kernels.sampling.gpu import plan

    tokens, cuts = _empty_draw(logits)
    for launch in plan(tokens, cuts, logits, Settings(*values), chip_of(logits.device).overlaps_launches):
        launch.run(logits.device)
    return tokens, cuts


def _draw_greedily(logits: Tensor) -> tuple[Tensor, Tensor]:
    """What `draw_by_sorting` gives at a temperature of 0."""
    best, tokens = logits.float().nan_to_num(-math.inf, math.inf, -math.inf).max(1, keepdim=True)
    return tokens[:, 0], (_ranks(best + 0.0) - tokens)[:, 0]


def draw_by_sorting(logits: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    size, scores = logits.shape[1], _scores(logits, settings)
    ranks, weights = _ranks(scores), _weights(scores)
    greedy = ~(settings.temperature >= COLDEST) | (scores.amax(1) == -math.inf)
    top_k = torch.where(greedy, 1, torch.where(settings.top_k > 0, settings.top_k, size)).clamp(max=size)

    cuts = torch.full_like(top_k, torch.iinfo(torch.long).min)
    if len(rows := ((top_k < size) | (settings.top_p < 1)).nonzero()[:, 0]):
        best, order = ranks[rows].topk(int(top_k[rows].max()))
        running, last = weights[rows].gather(1, order).cumsum(1), top_k[rows, None] - 1
        total, top_p = running.gather(1, last), settings.top_p[rows, None]
        needed = (total.double() * top_p.clamp(min=0)).ceil().long().clamp(min=1).minimum(total)
        last = torch.where(top_p < 1, (running < needed).sum(1, keepdim=True), last)
        cuts[rows] = best.gather(1, last)[:, 0]

    running = torch.where(_kept(ranks, weights, cuts, settings), weights, 0).cumsum(1)
    total = running[:, -1]
    target = (uniform(settings.seed, settings.position) * total).long().minimum(total - 1)
    return (running <= target[:, None]).sum(1), cuts


def filtered(logits: Tensor, settings: Settings) -> Tensor:
    """The scores of the tokens that the filters keep, and -inf. An unfiltered draw from them gives the same token."""
    scores = _scores(logits, settings)
    kept = _kept(_ranks(scores), _weights(scores), draw(logits, *settings)[1], settings)
    return torch.where(kept, scores, -math.inf)


def uniform(seed: Tensor, position: Tensor) -> Tensor:
    """The top 53 bits of the first two words of Philox4x32-10, as a float64 in [0, 1)."""
    key, zero = (seed & _WORD, seed >> 32 & _WORD), torch.zeros_like(position)
    words = position & _WORD, position >> 32 & _WORD, zero, zero
    for _ in range(10):
        first, second = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        scrambled = (second >> 32 ^ words[1] ^ key[0], second, first >> 32 ^ words[3] ^ key[1], first)
        words, key = tuple(word & _WORD for word in scrambled), (key[0] + 0x9E3779B9, key[1] + 0xBB67AE85)  # type: ignore[assignment]
    return (words[0] << 21 | words[1] >> 11).double() * 2.0**-53


def _scores(logits: Tensor, settings: Settings) -> Tensor:
    scores = logits.float() / torch.where(settings.temperature >= COLDEST, settings.temperature, 1.0)[:, None]
    return torch.where(scores == scores, scores + 0.0, -math.inf)


def _ranks(scores: Tensor) -> Tensor:
    """Distinct integers that rise with the score and, among equal scores, fall with the index."""
    bits = scores.view(torch.int32)
    ordered = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long()
    return ordered << INDEX_BITS | (2**INDEX_BITS - 1 - torch.arange(scores.shape[1], device=scores.device))


def _weights(scores: Tensor) -> Tensor:
    """exp(score - max) in fixed point. Libraries' exponentials differ in their last bits; sums and products do not."""
    row_max = scores.amax(1, keepdim=True)
    exponent = torch.where(scores == row_max, 0.0, (scores - row_max) * LOG2_E).clamp(min=-64)
    whole = (exponent + 0.5).floor()
    fraction, power = exponent - whole, torch.zeros_like(scores)
    for coefficient in POWER_SERIES:
        power.mul_(fraction).add_(coefficient)
    return (power * (whole.int() + 127 + WEIGHT_BITS << 23).view(torch.float32)).long()


def _kept(ranks: Tensor, weights: Tensor, cuts: Tensor, settings: Settings) -> Tensor:
    least = (torch.where(settings.min_p > 0, settings.min_p, 0.0).clamp(max=1) * 2.0**WEIGHT_BITS).long()
    return (ranks >= cuts[:, None]) & (weights >= least[:, None])
