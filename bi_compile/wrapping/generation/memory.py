"""How large the cache of one round is."""

import os

import torch

from bi_compile.kernels.attention.paged_op import NO_WINDOW
from bi_compile.wrapping.generation.allocation import SMALL_CACHE
from bi_compile.wrapping.generation.pages import Pool
from bi_compile.wrapping.generation.scheduler import Limits, Request
from bi_compile.wrapping.generation.served import Engine

MEMORY_SHARE = 0.7  # of what is free, for the pages
ROUNDED_BYTES = SMALL_CACHE  # such a cache has one of a few sizes, so that a later call can use the same CUDA graphs


def pools_for(engine: Engine, requests: list[Request], limits: Limits, share: float, rewinds: int) -> list[Pool]:
    """They hold a full step of average requests. Sliding layers get a pool of their own if that is the smaller one.

    `share` is the part of its usual memory that the cache may take. A request may go back by `rewinds` computed tokens.
    """
    page, device, running = limits.page, engine.model.device, min(len(requests), engine.limits.rows)
    needs = [-(-each.end // page) for each in requests]
    shared = {each.tokens[: each.prompt].tobytes(): (each.prompt - 1) // page for each in requests}
    total = sum(needs) - sum((each.prompt - 1) // page for each in requests) + sum(shared.values())
    whole, window = Pool(total * running // len(requests) + running + 1, NO_WINDOW), engine.findings.window + rewinds
    sliding = Pool(running * (window // page + 3) + limits.tokens // page + 1, window)
    pools = [whole, sliding] if sliding.pages < whole.pages else [whole]
    rounded = [each._replace(pages=_rounded(each.pages)) for each in pools]
    if device.type == "cuda" and engine.findings.bytes_of(rounded, page) <= ROUNDED_BYTES:
        pools = rounded
    if (size := engine.findings.bytes_of(pools, page)) > ROUNDED_BYTES or share < 1:
        share *= min(free_bytes(device) * MEMORY_SHARE / size, 1)
    least = [min(max(needs), each.most_held(limits.tokens, page)) + 1 for each in pools]
    return [Pool(max(int(each.pages * share), count), each.window) for each, count in zip(pools, least, strict=True)]


def width_for(engine: Engine, requests: list[Request]) -> int:
    """Of the block table. A graph would keep a size of 1."""
    width = max(-(-max(each.end for each in requests) // engine.limits.page), 2)
    return _rounded(width) if engine.model.device.type == "cuda" else width


def _rounded(count: int) -> int:
    return max(1 << (count - 1).bit_length(), 16)


def free_bytes(device: torch.device) -> int:
    """A CPU's memory is taken only when it is written, and its file cache gives way."""
    if device.type != "cuda":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
