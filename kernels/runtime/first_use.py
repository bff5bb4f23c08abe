"""A fast schedule runs only once it has given a plain schedule's bits, on this GPU and with this Triton.

The verdicts lie beside the compiled code, so a later process builds nothing that only a check needs.
"""

import contextlib
import functools
import hashlib
import logging
import math
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from bi_compile.kernels.runtime.building import build_together
from bi_compile.kernels.runtime.caches import source_digest, use_private_caches
from bi_compile.kernels.runtime.chip import Chip
from bi_compile.kernels.runtime.fitting import first_to_fit
from bi_compile.kernels.runtime.launch import Launch, collected
from bi_compile.kernels.runtime.private import triton_builds

RESULTS = 2**18  # that a check compares. Another order changes the rounding of only about one 16-bit result in 2^13
_STORED = {b"same": True, b"other": False}
_verdicts: dict[Hashable, bool] = {}
_log = logging.getLogger(__name__)


def is_sound(like: Tensor, case: tuple[Hashable, ...], check: Callable[[], bool], by_hand: bool = False) -> bool:
    """`case` names all that the check's kernels follow, and has the same `repr` in every process.

    Nothing is checked in a capture, where no result could be read. For a meta tensor, `check` only names its kernels.
    A kernel `by_hand` may fail to build, since Gluon changes from release to release.
    """
    if like.is_cpu:  # in the interpreter, or for a GPU that is not there
        return True
    device = like.get_device() if like.is_cuda else torch.cuda.current_device()
    if (key := (device, *case)) not in _verdicts:
        path, verdict = _folder(device) / hashlib.sha256(repr(case).encode()).hexdigest()[:32], None
        with contextlib.suppress(OSError):
            verdict = _STORED.get(path.read_bytes())
        if verdict is None:
            if like.is_meta or torch.cuda.is_current_stream_capturing():
                return like.is_meta and check()
            verdict = _checked(case, check, path, by_hand)
        _verdicts[key] = verdict
    return _verdicts[key]


def _checked(case: tuple[Hashable, ...], check: Callable[[], bool], path: Path, by_hand: bool) -> bool:
    """An error is not stored, since a full disk could be its cause."""
    try:
        verdict = check()
    except Exception as error:
        if not by_hand or isinstance(error, torch.OutOfMemoryError):
            raise
        _log.info("A slower kernel takes the place of %s, which could not be built: %s", case, error)
        return False
    if not verdict:
        _log.info("A slower kernel takes the place of %s, which gives other bits on this GPU.", case)
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, exist_ok=True)
        path.write_bytes(b"same" if verdict else b"other")
    return verdict


@functools.cache
def _folder(device: int) -> Path:
    facts = torch.cuda.get_device_name(device), triton_builds.toolchain(), source_digest()
    return use_private_caches() / f"bi_compile-checks-{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}"


def agree(chip: Chip, results: Sequence[Tensor | None], *rivals: Sequence[list[Launch]]) -> bool:
    """Whether each rival writes all of `results`, with the same values. It runs the first of its plans that fits."""
    found, tensors = [], [x for x in results if x is not None]
    usual = [launch for plans in rivals for launch in plans[0]]
    if tensors[0].is_meta:
        collected.get().extend(usual)
        return True
    build_together(launch.compile for launch in usual)
    for plans in rivals:
        for x in tensors:
            x.fill_(math.nan)
        for launch in first_to_fit(plans, chip):
            launch.run(tensors[0].device)
        found.append([x.clone() for x in tensors])
    return all(torch.equal(a, b) for other in found[1:] for a, b in zip(found[0], other, strict=True))


def noise(like: Tensor, *shapes: Sequence[int]) -> list[Tensor]:
    """With the type and the device of `like`. PyTorch's own generator is left as it is."""
    generator = None if like.is_meta else torch.Generator(like.device).manual_seed(0)
    return [like.new_empty(shape).normal_(generator=generator) for shape in shapes]
