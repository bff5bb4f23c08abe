"""How a GPU multiplies two tiles."""

import torch

CHAIN = "fma"  # without tensor cores: one fused multiply-add in float32 for each term, in order, as on a CPU


def dot_precision(dtype: torch.dtype, tf32: bool = False, portable: bool = False) -> str:
    """bf16x6 keeps all of a float32 in three bfloat16 parts. float64 has no portable form."""
    if portable and dtype != torch.float64:
        return CHAIN
    if dtype != torch.float32:
        return "ieee"
    return "tf32" if tf32 else "bf16x6"
