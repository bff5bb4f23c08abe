"""A GPU's sums have the bits of the CPU's."""

import pytest
import torch
from support import assert_same_bits, compiled, dtypes, mixed

from bi_compile import set_batch_invariant_mode
from bi_compile.kernels.reduce.rows_op import add_rows

pytestmark = pytest.mark.gpu


def in_both_executors(function, *inputs):
    with set_batch_invariant_mode():
        want, eager = function(*(x.cpu() for x in inputs)).cuda(), function(*inputs)
    assert_same_bits([eager, compiled(function)(*inputs)], [want, want])
    return want


@dtypes(torch.float32, torch.bfloat16, torch.float16)
@pytest.mark.parametrize(("height", "count", "width"), [(9000, 4000, 640), (2, 9000, 130), (300, 4500, 1), (3, 0, 9)])
def test_rows(dtype, height, count, width):
    x, terms = mixed(height, width, dtype=dtype), mixed(width, count).T
    rows = (torch.rand(count, device="cuda") ** 3 * height).long()
    edges = terms.contiguous()
    edges[:6] = torch.tensor([torch.inf, -torch.inf, torch.nan, -0.0, 3e38, 1e-45])[:count, None]
    for old, new in [(x, terms), (x * 0, terms * 1e-40), (x[0].expand_as(x), terms), (x.T.contiguous().T, edges)]:
        assert_same_bits(add_rows(old, rows, new).cpu(), add_rows(old.cpu(), rows.cpu(), new.cpu()))


def test_index_add_of_wide_rows():
    x, source = mixed(3, 70, 64, dtype=torch.bfloat16), mixed(3, 90, 64, dtype=torch.bfloat16)
    in_both_executors(lambda x, index, source: x.index_add(1, index, source), x, source[0, :, 0].long() % 70, source)


def test_a_total_is_rounded_to_float64_first():
    """Its grid points are 2^53 + 2^29 + 1. Rounded at once to float32, they would go up."""
    x = torch.full((2**17 + 2**16,), 1.0, device="cuda")
    x[: 2**17 + 2], x[-2], x[-1] = 1.5, 1 + 2.0**-6, 2.0**-35
    assert (x.double() * 2**35).long().sum() == 2**53 + 2**29 + 1
    assert in_both_executors(torch.sum, x) == 2**18


@pytest.mark.parametrize("dynamic", [False, True])
def test_what_follows_from_sizes_alone_reaches_the_cpu(dynamic):
    def counts(x):
        steps = torch.arange(3, device=x.device) + 1.0
        return [each.cpu() for each in (x.new_full((), len(x)), steps.to(x.dtype), steps.sum(), steps.tan())]

    x = mixed(8, dtype=torch.bfloat16)
    with set_batch_invariant_mode():
        want = counts(x)
    assert_same_bits(compiled(counts, dynamic=dynamic)(x), want)


@pytest.mark.parametrize(("integer", "wide", "narrow", "number"), [
    (torch.int32, torch.float32, torch.bfloat16, 2**26 + 2**18 + 1),
    (torch.int64, torch.float64, torch.float32, 2**55 + 2**31 + 1),
], ids=str)  # fmt: skip
def test_an_integer_takes_both_roundings(integer, wide, narrow, number):
    x = torch.full((5,), number, dtype=integer, device="cuda")
    assert (in_both_executors(lambda x: x.to(wide).to(narrow), x) == 2 ** (number.bit_length() - 1)).all()
