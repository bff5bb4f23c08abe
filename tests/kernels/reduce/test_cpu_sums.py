"""The CPU's kernels for distances and for adding rows have the bits of the formulas that they stand for."""

import functools
import itertools
import math

import pytest
import torch
from support import assert_same_bits, changed, compiled, dtypes, mixed
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves

from bi_compile import set_batch_invariant_mode
from bi_compile.kernels.reduce.cpu_op import squared_distances
from bi_compile.kernels.reduce.op import exact_sum
from bi_compile.kernels.reduce.rows_op import add_rows
from bi_compile.kernels.runtime import build
from bi_compile.passes.rules import scatters

values = functools.partial(mixed, device="cpu")
EDGES = [math.inf, -math.inf, math.nan, -0.0, 3e38, -3e38, 1e-45, -1e-39, 1e-20, 1e19]


@pytest.fixture(params=[None, "DEFAULT"], ids=["widest", "narrowest"])
def any_build(request, monkeypatch):
    monkeypatch.setattr(build, "load", functools.partial(build.load, capability=request.param))


def with_edges(x, count):
    x.view(-1)[torch.randint(x.numel(), (count,))] = torch.tensor(EDGES)[torch.randint(len(EDGES), (count,))].to(x)
    return x


def by_differences(a, b):
    return exact_sum((a[:, :, None] - b[:, None]) ** 2, [3], False, "any")[..., 0]


@pytest.mark.usefixtures("any_build")
@pytest.mark.parametrize(("M", "N", "K"), [(1, 1, 1), (3, 37, 70), (300, 290, 5), (37, 3, 4200), (0, 4, 3), (2, 4, 0)])
def test_distances(M, N, K):
    a, b = values(2, M, K), values(2, K, N).mT
    for scale in (1, 1e-22, 1e17):
        assert_same_bits(squared_distances(a * scale, b * scale), by_differences(a * scale, b * scale))
    if M and K:
        assert_same_bits(squared_distances(with_edges(a, M), b), by_differences(a, b))


@pytest.mark.usefixtures("any_build")
@pytest.mark.parametrize("count", [3, 40, 700])
@pytest.mark.parametrize("small", [2**-18 * 0.999, 2**-18 * 1.001], ids=["rounded down", "rounded up"])
def test_a_distance_that_the_grid_moves_across_a_tie(count, small):
    """Each small square is moved by half a point of the grid. All lanes are equal, so none makes the others exact."""
    b = torch.full((400, 16, count + 2), small)
    b[:, :, 1] = (2**-24 + torch.linspace(-2, 1, len(b))[:, None] * count * 2**-36).sqrt()
    b[:, :, -1] = 1
    a = torch.zeros(len(b), 2, count + 2)
    a[:, 1, 0] = torch.rand(len(b)) * 0.2  # a neighbour moves the value that the sum starts from
    for points, scale in itertools.product((a[:, :1], a), (1, 2**-25, 2**40)):
        got = squared_distances(points * scale, b * scale)
        assert_same_bits(got, by_differences(points * scale, b * scale))
        assert changed(got[:, 0], (b * scale).square().double().sum(2).float()) > 0


@pytest.mark.usefixtures("any_build")
def test_small_distances_when_subnormals_are_flushed():
    a, b = torch.randn(2, 1, 16, 33) * 2**-56
    torch.set_flush_denormal(True)
    try:
        assert_same_bits(squared_distances(a, b), by_differences(a, b))
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.usefixtures("any_build")
@pytest.mark.parametrize("K", [2, 33, 500])
def test_distances_of_points_as_they_come(K):
    normal = torch.randn(1, 300, K)
    clusters = torch.randn(3, K)[torch.arange(300) % 3] * 100
    for x in (normal, normal + 1e4, normal + clusters, normal.bfloat16().float(), (normal * 900).round(), normal**7):
        assert_same_bits(squared_distances(x[:, :90], x), by_differences(x[:, :90], x))


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "DEFAULT", reason="Inductor uses no vectors")
@dtypes(torch.float32, torch.bfloat16)
def test_compiled_sums_combine_their_lanes_with_our_functions(dtype):
    def reductions(x, counts):
        return x.sum(1), x.double().amax(1), counts.amin(1), counts.long().sum(1)

    x = with_edges(values(70, 77, dtype=dtype), 30)
    counts = torch.randint_like(x, -(2**31), 2**31, dtype=torch.int32)
    got, (code,) = run_and_get_code(compiled(reductions), x, counts)
    with set_batch_invariant_mode():
        assert_same_bits(got, reductions(x, counts))
    assert "bi_compile::widened<" in code and "bi_compile::bits_as<" in code
    assert all(f"bi_compile::reduced<at::vec::Vectorized<{each}>" in code for each in ("double", "int32_t", "int64_t"))


def test_cdist_has_one_result_with_and_without_a_gradient_under_both_executors():
    a, b = values(2, 1, 30, 50), values(3, 40, 50)
    with set_batch_invariant_mode(), torch.enable_grad():
        want = torch.cdist(a.clone().requires_grad_(), b).detach()
        assert_same_bits([torch.cdist(a, b), torch.vmap(torch.cdist, (0, None))(a, b)], [want, want])
    assert_same_bits(compiled(torch.cdist, dynamic=True)(a, b), want)
    assert changed(torch.cdist(a, b), want) > 0


@pytest.mark.usefixtures("any_build")
@dtypes(torch.float32, torch.bfloat16, torch.float16)
@pytest.mark.parametrize(("height", "count", "width"), [(500, 40, 37), (2, 9000, 16), (7, 60, 8), (3, 0, 9)])
def test_rows(monkeypatch, dtype, height, count, width):
    monkeypatch.setattr(scatters, "LEAST_COLUMNS", {})
    x, rows, terms = values(height, width, dtype=dtype), torch.randint(height, (count,)), values(width, count).T
    cases = [(x, terms), (x * 0, terms * 1e-40), (x.T.contiguous().T, terms.abs().contiguous() + 99)]
    cases += [(with_edges(x.clone(), height * 3), with_edges(terms.contiguous(), 20) if count else terms)]
    for old, new in cases:
        assert_same_bits(add_rows(old, rows, new), scatters._rows_added(old, rows, new))


@pytest.mark.parametrize("row", [-1, 3])
def test_a_row_out_of_range_is_refused(row):
    with pytest.raises(IndexError, match="out of range for 3 rows"):
        add_rows(values(3, 8), torch.tensor([0, row]), values(2, 8))


OVER_ROWS = {
    "sum": lambda x, dim: x.sum(dim),
    "mean": lambda x, dim: x.mean(dim),
    "softmax": lambda x, dim: x.softmax(dim),
    "var": lambda x, dim: torch.var_mean(x, dim, correction=0),
    "layer_norm": lambda x, dim: torch.layer_norm(x.movedim(dim, -1), [x.shape[dim]], x.new_ones(x.shape[dim]) * 3),
}


@dtypes(torch.float32, torch.bfloat16)
@pytest.mark.parametrize("function", OVER_ROWS.values(), ids=OVER_ROWS)
@pytest.mark.parametrize(("shape", "dim"), [((37, 4), 1), ((3, 40, 1), 2), ((2, 2100, 19), 1), ((5, 33, 24), 2)])
def test_rows_that_are_taken_across_have_the_bits_of_single_rows(function, dtype, shape, dim):
    x = with_edges(values(*shape, dtype=dtype), 9)
    with set_batch_invariant_mode():
        rows = x.movedim(dim, -1).flatten(0, -2)
        got = tree_leaves(function(x, dim))
        want = [torch.stack(each) for each in zip(*(tree_leaves(function(row, 0)) for row in rows), strict=True)]
    is_in_place = function is OVER_ROWS["softmax"]
    assert_same_bits([(x.movedim(dim, -1) if is_in_place else x).flatten() for x in got], [*map(torch.flatten, want)])


@pytest.mark.usefixtures("any_build")
@pytest.mark.parametrize("count", [1, 2, 5])
def test_each_term_is_rounded_to_the_grid_at_every_scale(count):
    """The two largest cancel, so the sum shows the last points of the grid. Many terms lie halfway between two."""
    largest = (1.5 * 2.0 ** torch.arange(-149.0, 128, dtype=torch.float64)).repeat(40)
    sizes = torch.randint(1, 25, (count, len(largest)))
    small = (torch.rand(sizes.shape) * 2.0**sizes).round() * torch.randn(sizes.shape).sign() * (largest / 1.5 * 2**-37)
    terms = torch.cat([largest[None], -largest[None], small]).float()
    got = add_rows(terms[:1], torch.zeros(count + 1, dtype=torch.long), terms[1:])
    assert_same_bits(got, exact_sum(terms, [0], False, "any"))
