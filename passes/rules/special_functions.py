"""Special functions take PyTorch's eager kernels in both executors. Inductor's code for them has other last bits."""

import functools
from typing import Any

import torch
from torch import Tensor

from bi_compile.kernels.pointwise.op import special_function
from bi_compile.kernels.runtime.checks import require
from bi_compile.kernels.runtime.library import accumulator_type
from bi_compile.passes.registry import rewrites

aten = torch.ops.aten
_UNARY = """airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 erfcx i1 i1e modified_bessel_i0 modified_bessel_i1
modified_bessel_k0 modified_bessel_k1 ndtri scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0"""
_BINARY = ["zeta", "hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"]
_BINARY += [f"{shift}chebyshev_polynomial_{kind}" for shift in ("", "shifted_") for kind in "tuvw"]


def _from_pytorch(name: str, *operands: Any, order: tuple[int, ...] = ()) -> Tensor:
    """16-bit operands are widened, since some of the CPU's kernels would take their steps in 16 bits."""
    dtype = torch.result_type(operands[0], operands[-1])
    require(not dtype.is_complex, "real operands")
    dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
    largest, wide = max((x for x in operands if isinstance(x, Tensor)), key=Tensor.dim), accumulator_type(dtype)
    tensors = (
        x.to(largest.device, wide) if isinstance(x, Tensor) else largest.new_full((), x, dtype=wide) for x in operands
    )
    x, *others = torch.broadcast_tensors(*tensors)
    return special_function(x, name, order, others).to(dtype)


for _name in (*_UNARY.split(), *_BINARY):
    _packet = getattr(aten, f"special_{_name}")
    _forms = (getattr(_packet, overload) for overload in _packet.overloads() if not overload.endswith("out"))
    rewrites(*_forms)(functools.partial(_from_pytorch, _name))
rewrites(aten.digamma.default)(functools.partial(_from_pytorch, "digamma"))
rewrites(aten.i0.default)(functools.partial(_from_pytorch, "modified_bessel_i0"))  # which has no vector loop


@rewrites(aten.polygamma.default)
def polygamma(n: int, x: Tensor) -> Tensor:
    return _from_pytorch("polygamma", x, order=(n,))
