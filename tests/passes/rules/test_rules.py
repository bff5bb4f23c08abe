"""Every row of the case table is right, passes the audit, and ignores the other rows of its batch."""

import pytest
import torch
from cases import CASES, FAMILIES, WITHOUT_BACKWARD
from support import DEVICE, assert_accurate, assert_same_bits, changed, compiled, dtypes, mixed, rewritten, slow

from bi_compile import set_batch_invariant_mode

QUICK_TO_COMPILE = ("reductions", "attention")
each_case = pytest.mark.parametrize("name", CASES)


def inputs(dtype=torch.float32, rows=19):
    return mixed(rows, 6, 40, dtype=dtype), mixed(40, 40, dtype=dtype)


@each_case
@dtypes(torch.float16, torch.float64)
def test_a_case_is_accurate(name, dtype):
    x, w = inputs(dtype)
    assert_accurate(rewritten(CASES[name])(x, w), CASES[name], x, w)


@pytest.mark.parametrize("name", [name for name in CASES if name not in WITHOUT_BACKWARD])
def test_a_case_has_the_right_gradients(name):
    @torch.enable_grad()
    def gradients(fn, x, w):
        x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
        out = fn(x, w)
        return out.detach(), *torch.autograd.grad(out.nan_to_num(0).sin().sum() + x.sum() + w.sum(), (x, w))

    (x, w), run = inputs(torch.float64, rows=3), rewritten(CASES[name])
    torch.testing.assert_close(gradients(run, x, w), gradients(CASES[name], x, w), equal_nan=True)


def every_case_of(family):
    return lambda x, w: {name: case(x, w) for name, case in FAMILIES[family].items()}


@pytest.mark.parametrize("family", [name if name in QUICK_TO_COMPILE else slow(name) for name in FAMILIES])
@dtypes(slow(torch.bfloat16), torch.float32)
def test_a_compiled_row_is_the_same_alone_and_in_a_dynamic_batch(family, dtype):
    (x, w), run = inputs(dtype), compiled(every_case_of(family))
    alone = run(x[11:12].clone(), w)
    for name, together in run(x, w).items():
        assert_same_bits(together[11:12], alone[name], name)
        assert_accurate(together, CASES[name], x, w, what=name)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_case_is_the_same_when_every_size_is_dynamic(family):
    x, w = inputs()
    static = compiled(every_case_of(family), dynamic=False)(x, w)
    torch.compiler.reset()
    for name, dynamic in compiled(every_case_of(family), dynamic=True)(x, w).items():
        assert_same_bits(dynamic, static[name], name)


def test_a_convolution_takes_images_of_changing_size():
    x, weight = mixed(2, 3, 12, 14), mixed(8, 3, 3, 3)
    run = compiled(lambda x: torch.conv2d(x.relu(), weight, stride=2), dynamic=True)
    whole = run(x)
    assert_same_bits(run(x[..., :7, :9].contiguous()), whole[..., :3, :4])


def test_stock_compilation_fails_that_check():
    x, w = mixed(300, 1000), mixed(1000, 100)
    run = torch.compile(lambda x: x @ w)
    assert changed(run(x[11:12].clone()), run(x)[11:12]) > 0


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_autocast_and_grad_modes_keep_the_bits(mode):
    layer = torch.nn.MultiheadAttention(40, 4, device=DEVICE).eval()
    x, _ = inputs()

    def attend(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return layer(x, x, x, need_weights=False)[0].softmax(-1)

    want = compiled(attend)(x)
    with mode():
        assert_same_bits(compiled(attend)(x), want)
    assert want.dtype == attend(x).dtype
    torch.testing.assert_close(want, attend(x), atol=1e-3, rtol=0.05)


def test_integer_products_and_sums_stay_exact():
    def fn(x):
        return (x @ x.T if x.is_cpu else x).sum(0), x.cumsum(1), torch.einsum("ij->j", x)

    x = torch.randint(2**28, (5, 7), device=DEVICE)
    assert_same_bits(rewritten(fn)(x), fn(x))


@dtypes(torch.bfloat16, torch.float32)
@pytest.mark.parametrize("size, k", [(1024, 16), (1031, 0), (70_001, 50)])
def test_the_top_of_a_long_row_is_the_start_of_its_stable_sort(dtype, size, k):
    x = mixed(5, size, dtype=dtype)
    x[1], x[2], x[3] = x[1].round().clamp(max=0), -torch.inf, x[3].sort().values
    x[2, -3:-1], x[4, ::777] = 1, torch.nan
    want = [each[:, :k].T for each in x.sort(stable=True, descending=True)]
    assert_same_bits(list(rewritten(lambda x: x.topk(k, 0))(x.T)), want)
    with set_batch_invariant_mode():
        assert_same_bits(list(x.T.topk(k, 0)), want)


@pytest.mark.parametrize("dim, count", [(0, 3), (1, 30), (2, 0)])
def test_index_add_has_the_bits_of_a_scatter(dim, count):
    x = mixed(50, 4, 6, dtype=torch.bfloat16).movedim(0, 2).contiguous().movedim(2, 0)
    index = torch.randint(3, (count,), dtype=torch.int32, device=DEVICE)
    terms = mixed(*x.shape[:dim], count, *x.shape[dim + 1 :], dtype=x.dtype)
    places = index.long().view(-1, *[1] * (2 - dim)).expand_as(terms)
    got, want = rewritten(lambda x: (x.index_add(dim, index, terms), x.scatter_add(dim, places, terms)))(x)
    assert_same_bits(got, want)
