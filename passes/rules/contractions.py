"""Products of several factors or dimensions, taken left to right. PyTorch orders and simplifies them by their sizes."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from bi_compile.kernels.runtime.checks import alike, require, shaped
from bi_compile.passes.registry import intercepts

aten = torch.ops.aten
Label = str | int  # a letter, or a dimension under the ellipsis, counted from the right


class Term(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def arranged(self, labels: Sequence[Label]) -> Tensor:
        """The tensor with its dimensions in the order of `labels`, and size 1 for those that it lacks."""
        tensor = self.tensor.permute([self.labels.index(label) for label in labels if label in self.labels])
        for place, label in enumerate(labels):
            if label not in self.labels:
                tensor = tensor.unsqueeze(place)
        return tensor

    def keeping(self, needed: set[Label]) -> "Term":
        """Summed over every other label."""
        dims = [dim for dim, label in enumerate(self.labels) if label not in needed]
        tensor = self.tensor.sum(dims, dtype=self.tensor.dtype) if dims else self.tensor
        return Term(tensor, [label for label in self.labels if label in needed])


@intercepts(aten.einsum.default)
def einsum(equation: str, operands: Sequence[Tensor], *, path: Sequence[int] | None = None) -> Tensor:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = [Term(x, _labels(text, x.ndim)) for text, x in zip(inputs.split(","), operands, strict=True)]
    written = [label for term in terms for label in term.labels]
    if not arrow:
        output = "..." + "".join(sorted(c for c in written if isinstance(c, str) and written.count(c) == 1))
    hidden = len({label for label in written if isinstance(label, int)})
    return _contract(terms, _labels(output, len(output) - 3 + hidden))


@intercepts(aten.tensordot.default)
def tensordot(a: Tensor, b: Tensor, a_dims: Sequence[int], b_dims: Sequence[int]) -> Tensor:
    alike(a, b)
    shared = {b_dim % b.ndim: a_dim % a.ndim for a_dim, b_dim in zip(a_dims, b_dims, strict=True)}
    left: list[Label] = [*range(a.ndim)]
    right: list[Label] = [shared.get(dim, a.ndim + dim) for dim in range(b.ndim)]
    output = [label for label in left + right if label not in shared.values()]
    return _contract([Term(a, left), Term(b, right)], output).contiguous()


@intercepts(aten.bilinear.default)
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    alike(a, b, weight, bias)
    require(weight.ndim == 3, "a weight of 3 dimensions")
    shaped("input1", a, *a.shape[:-1], weight.shape[1])
    shaped("input2", b, *a.shape[:-1], weight.shape[2])
    if bias is not None:
        shaped("bias", bias, weight.shape[0])
    result = einsum("...i,oij,...j->...o", [a, weight, b]).contiguous()
    return result if bias is None else result + bias


@intercepts(aten.linalg_multi_dot.default, aten.chain_matmul.default)
def multi_dot(factors: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.matmul, factors) if len(factors) > 1 else factors[0].clone()


def _labels(text: str, rank: int) -> list[Label]:
    before, ellipsis, after = text.partition("...")
    return [*before, *range(len(before) + len(after) - rank if ellipsis else 0, 0), *after]


def _contract(terms: list[Term], output: list[Label]) -> Tensor:
    result, *rest = map(_diagonal, terms)
    for place, term in enumerate(rest):
        result = _pair(result, term, set(output).union(*(later.labels for later in rest[place + 1 :])))
    return result.keeping(set(output)).arranged(output)


def _diagonal(term: Term) -> Term:
    """The term with no label twice."""
    for second, label in enumerate(term.labels):
        first = term.labels.index(label)
        if first != second:
            others = [other for dim, other in enumerate(term.labels) if dim not in (first, second)]
            return _diagonal(Term(term.tensor.diagonal(0, first, second), [*others, label]))
    return term


def _pair(a: Term, b: Term, needed: set[Label]) -> Term:
    a, b = a.keeping(needed | set(b.labels)), b.keeping(needed | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    labels = batch + rows + columns
    if not inner:
        return Term(a.arranged(labels) * b.arranged(labels), labels)

    left, right = a.arranged(batch + rows + inner), b.arranged(batch + inner + columns)
    split, other_split = len(batch + rows), len(batch + inner)
    depth = torch.broadcast_shapes(left.shape[split:], right.shape[len(batch) : other_split])
    height, width = left.shape[len(batch) : split], right.shape[other_split:]
    left_batch, right_batch = left.shape[: len(batch)], right.shape[: len(batch)]
    if left.dtype != right.dtype and guard_or_false(math.prod(depth) == 1):  # eager multiplies these, and so promotes
        left, right = (x.to(torch.result_type(left, right)) for x in (left, right))
    left = left.expand(*left_batch, *height, *depth).reshape(*left_batch, math.prod(height), math.prod(depth))
    right = right.expand(*right_batch, *depth, *width).reshape(*right_batch, math.prod(depth), math.prod(width))
    product = left @ right
    return Term(product.reshape((*product.shape[:-2], *height, *width)), labels)
