"""The facts about a GPU that launch choices depend on."""

import functools
from typing import Any, NamedTuple

import torch
import triton

TRITON = tuple(map(int, triton.__version__.split(".")[:2]))


class Chip(NamedTuple):
    capability: tuple[int, int]
    processors: int
    shared_memory: int  # bytes that one program may use

    @property
    def has_tma(self) -> bool:
        return self.capability[0] in (9, 10)

    @property
    def has_tall_products(self) -> bool:
        """Whether its tensor cores have a second instruction, which Triton takes for tiles of 64 rows or more."""
        return self.capability[0] not in (8, 12)

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start before the last one ends, by programmatic dependent launch."""
        return self.capability[0] >= 9 and not triton.knobs.runtime.interpret

    @property
    def runs_gluon(self) -> bool:
        """Whether it has the instructions of the kernels that are scheduled by hand."""
        return self.capability == (9, 0) and self.overlaps_launches


HOPPER = Chip((9, 0), 132, 232_448)  # the H100 and H200, on which the launch choices were measured


def chip_of(device: torch.device) -> Chip:
    """Precompilation's meta tensors stand for the current GPU."""
    return _chip(torch.device("cuda", torch.cuda.current_device()) if device.type == "meta" else device)


@functools.cache
def _chip(device: torch.device) -> Chip:
    properties: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip or properties.major < 8:
        raise NotImplementedError(
            f"bi_compile needs an NVIDIA GPU of compute capability 8.0 or higher, and {device} is {properties.name}"
        )
    return Chip(
        (properties.major, properties.minor), properties.multi_processor_count, properties.shared_memory_per_block_optin
    )
