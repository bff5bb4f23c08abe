"""Tells whether a matrix product's kernel gives the reference bits on this GPU.

Triton builds another kernel for each layout, alignment and form of bias. So the check runs on small stand-ins that
are like the real operands in all of those, and therefore runs the very kernel that will serve them.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bi_compile.kernels.runtime.library import accumulator_type

Product = tuple[Tensor, Tensor, Tensor | None]  # the result, the right factor and the bias
SIDE, DEPTH = 272, 1104  # multiples of 16 that take several tiles and several steps


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # in elements, from an aligned address
    dtype: torch.dtype

    @classmethod
    def like(cls, x: Tensor, sides: Sequence[int]) -> "Layout":
        """Sizes near `sides`. Those sizes and strides that are 0 or 1 stay so, and the others keep their alignment."""
        shape = [_like(size, side) for size, side in zip(x.shape, sides[-x.ndim :], strict=True)]
        shape[:-2] = [min(size, 2) for size in shape[:-2]]
        strides, extent = [0] * x.ndim, 1
        for dim in sorted(range(x.ndim), key=x.stride):
            overlaps = x.stride(dim) == 1 and extent > 1 and shape[dim] > 1
            strides[dim] = extent if overlaps else _like(x.stride(dim), extent)
            extent += strides[dim] * (shape[dim] - 1)
        return cls(tuple(shape), tuple(strides), x.data_ptr() % 16 // x.itemsize, x.dtype)

    def holding(self, values: Tensor, device: torch.device) -> Tensor:
        extent = 1 + sum(step * (size - 1) for size, step in zip(self.shape, self.strides, strict=True))
        memory = torch.zeros(self.offset + extent, dtype=self.dtype, device=device)
        x = memory.as_strided(self.shape, self.strides, self.offset)
        distinct = tuple(slice(None if step else 1) for step in self.strides)
        x[distinct] = values[distinct]
        return x


class StandIns(NamedTuple):
    a: Layout
    products: tuple[tuple[Layout, Layout, Layout | None], ...]

    @classmethod
    def of(cls, a: Tensor, products: Sequence[Product]) -> "StandIns":
        result = (2, SIDE, SIDE)
        matrices = [Layout.like(b, (2, DEPTH, SIDE)) for _, b, _ in products]
        strides = max(each.strides for each in matrices)  # products that share a launch share their strides
        layouts = [
            (
                Layout.like(out, result),
                b._replace(strides=strides),
                None if bias is None else Layout.like(bias.expand(out.shape), result),
            )
            for (out, _, bias), b in zip(products, matrices, strict=True)
        ]
        return cls(Layout.like(a, (2, SIDE, DEPTH)), tuple(layouts))

    def on_meta(self) -> list[tuple[Tensor, list[Product]]]:
        """What `agree` gives its reference."""
        layouts = self.a, *(b for _, b, _ in self.products)
        a, *matrices = (torch.empty(each.shape, dtype=each.dtype, device="meta") for each in layouts)
        return [(left, [product]) for left, product in (_for_reference(a, b) for b in matrices)]

    def agree(
        self,
        device: torch.device,
        candidate: Callable[[Tensor, list[Product]], object],
        reference: Callable[[Tensor, list[Product]], object],
    ) -> bool:
        """Each fills in the results. `reference` gets one layout, whatever the candidate's is, and no bias."""
        generator = torch.Generator().manual_seed(0)

        def draw(layout: Layout) -> Tensor:
            first, second = torch.randn(2, *layout.shape, generator=generator, dtype=torch.float64, device="cpu")
            return first * second.exp()

        a = self.a.holding(_cancelling(draw(self.a), -1, 1), device)
        products: list[Product] = [
            (
                torch.full(out.shape, math.nan, dtype=out.dtype, device=device),
                b.holding(_cancelling(draw(b), -2, -1), device),
                bias and bias.holding(draw(bias) * 1e-5, device),
            )
            for out, b, bias in self.products
        ]
        candidate(a, products)
        for out, b, bias in products:
            left, product = _for_reference(a, b)
            reference(left, [product])
            want = product[0][..., : out.shape[-2], : out.shape[-1]]
            if not torch.equal(out, (want if bias is None else want + bias).to(out.dtype)):
                return False
        return True


def _like(number: int, least: int) -> int:
    return number if number <= 1 else -(-least // 16) * 16 + math.gcd(number, 16) % 16


def _cancelling(values: Tensor, dim: int, sign: int) -> Tensor:
    """The second half of K takes back the first. What is left are roundings, which show even in a 16-bit result."""
    half = values.narrow(dim, 0, values.shape[dim] // 2)
    return torch.cat([half, half * sign, values.narrow(dim, 0, values.shape[dim] % 2) * 1e-3], dim)


def _for_reference(a: Tensor, b: Tensor) -> tuple[Tensor, Product]:
    left, right = _dense(a), _dense(b.mT).mT
    return left, (left.new_empty((*left.shape[:-1], right.shape[-1]), dtype=accumulator_type(a.dtype)), right, None)


def _dense(matrices: Tensor) -> Tensor:
    """With zeros up to the next multiples of 16."""
    height, width = matrices.shape[-2:]
    dense = matrices.new_zeros(*matrices.shape[:-2], height + -height % 16, width + -width % 16)
    dense[..., :height, :width] = matrices
    return dense
