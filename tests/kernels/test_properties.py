"""Random shapes, strides, types, masks, special values and graphs. `--hypothesis-profile=long` tries many more."""

import pytest
import torch
import torch.nn.functional as F
from attention_cases import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, FLOATS, assert_accurate, assert_close_to, assert_same_bits, compiled, mixed, rewritten, slow

from bi_compile.kernels.attention.op import attention
from bi_compile.kernels.matmul.op import matmul
from bi_compile.kernels.reduce.op import exact_sum

seeds, types = st.integers(0, 2**31), st.sampled_from(FLOATS)
sizes = st.integers(1, 20) | st.sampled_from([31, 33, 64, 65, 129, 193, 257, 300])
specials = st.sampled_from([torch.nan, torch.inf, -torch.inf, -0.0, 6e4])
layouts = st.tuples(st.booleans(), st.integers(1, 2), st.integers(0, 3))


def laid_out(x, layout):
    """The same values with the last two dimensions swapped in memory or not, with gaps, and at an offset."""
    swapped, step, offset = layout
    x = x.mT if swapped else x
    view = x.new_full((*x.shape[:-1], offset + step * x.shape[-1]), torch.nan)[..., offset::step].copy_(x)
    return view.mT if swapped else view


@given(seeds, types, sizes, sizes, sizes, layouts, layouts, specials, st.booleans())
def test_a_product_is_right_and_a_row_ignores_the_others(seed, dtype, M, N, K, left, right, special, biased):
    torch.manual_seed(seed)
    a, b, bias = mixed(M, K, dtype=dtype), mixed(K, N, dtype=dtype), mixed(N, dtype=dtype) if biased else None
    got = matmul(a, b, bias, dtype, False)
    scale = a.double().abs() @ b.double().abs() + (bias.abs() if biased else 0)
    error = got - (a.double() @ b.double() + (bias if biased else 0))
    types = torch.finfo(dtype), torch.finfo(torch.promote_types(dtype, torch.float32))
    assert (error.abs() <= (types[0].eps + (K + 2) * types[1].eps) * scale + types[0].tiny).all()
    crowd = F.pad(F.pad(a, (0, 0, seed % 40, 3), value=special), (0, seed % 5))
    again = matmul(laid_out(crowd, left), laid_out(F.pad(b, (0, 0, 0, seed % 5)), right), bias, dtype, False)
    assert_same_bits(again[seed % 40 :][:M], got)


@given(seeds, st.sampled_from(FLOATS[2:]), sizes, sizes, layouts, st.integers(-99, 99), st.lists(specials, max_size=2))
def test_a_sum_is_right_and_ignores_order_and_zeros(seed, dtype, rows, terms, layout, exponent, planted):
    torch.manual_seed(seed)
    x = mixed(rows, terms, dtype=dtype) * 2.0**exponent
    for special in planted:
        x[0, torch.randint(terms, ())] = special
    got, exact = exact_sum(x, [1], False, "any"), x.double().sum(1, keepdim=True)
    finite, slack = exact.isfinite(), 2 * torch.finfo(dtype).eps * x.double().abs().sum(1, keepdim=True)
    assert ((got - exact).abs() <= slack)[finite].all()
    assert_same_bits(got[~finite].double(), exact[~finite])
    shuffled = F.pad(x, (seed % 9, 2))[:, torch.randperm(terms + seed % 9 + 2)]
    assert_same_bits(exact_sum(laid_out(shuffled, layout), [1], False, "any"), got)


@given(
    seeds, types, sizes, st.sampled_from([3, 16, 40, 64, 128]), st.sampled_from([(1, 1), (4, 2), (3, 1)]),
    st.sampled_from(["full", "causal", "window", "holes", "bias"]), st.tuples(sizes, sizes), layouts, specials,
)  # fmt: skip
def test_attention_is_right_and_ignores_padding(seed, dtype, length, dim, heads, kind, pads, layout, special):
    torch.manual_seed(seed)
    q, k, v = (mixed(1, count, length, dim, dtype=dtype) for count in (heads[0], heads[1], heads[1]))
    seen = torch.ones(1, 1, length, length, dtype=torch.bool, device=DEVICE)
    holes = torch.rand(seen.shape, device=DEVICE) < 0.7
    holes[..., 0] = True
    seen = {"causal": seen.tril(), "window": seen.tril().triu(-1 - seed % 70), "holes": holes}.get(kind, seen)
    mask = mixed(1, heads[0], length, length, dtype=dtype) if kind == "bias" else seen
    got = attention(q, k, v, mask, None, False, None)
    assert_close_to(got.transpose(1, 2), reference(q, k, v, mask), 16)
    tensors = (laid_out(F.pad(x, (0, 0, *pads), value=special), layout) for x in (q, k, v))
    wide = F.pad(mask, pads * 2, value=-torch.inf if kind == "bias" else 0)
    assert_same_bits(attention(*tensors, wide, None, False, None)[:, pads[0] :][:, :length], got, "padded")
    if kind != "window":
        last = attention(q[:, :, -1:], k, v, mask[:, :, -1:], None, False, None)
        assert_same_bits(last, got[:, -1:], "decoded")


# Each takes [batch, tokens, 24], an earlier result and a matrix, and is well-conditioned.
STEPS = {
    "linear": lambda x, _, w: F.linear(x, w, w[0]),
    "residual": lambda x, earlier, _: x + earlier,
    "gate": lambda x, earlier, _: x * earlier.sigmoid(),
    "gelu": lambda x, *_: F.gelu(x),
    "layer norm": lambda x, _, w: F.layer_norm(x, (24,), w[1], w[2]),
    "rms norm": lambda x, *_: F.rms_norm(x, (24,), eps=1e-3),
    "softmax": lambda x, *_: x.softmax(-1) * 5,
    "log-sum": lambda x, *_: x - x.logsumexp(1, keepdim=True) / 3,
    "mean": lambda x, *_: x + x.mean((1, 2), keepdim=True),
    "running sum": lambda x, *_: x.cumsum(1) / x.shape[1],
    "attention": lambda x, earlier, _: F.scaled_dot_product_attention(x, earlier, x, is_causal=True),
    "attention by hand": lambda x, earlier, _: (x @ earlier.mT / 5).softmax(-1) @ x,
    "convolution": lambda x, _, w: F.conv1d(x.mT, w.view(24, 8, 3), padding=1, groups=3).mT,
    "pool": lambda x, *_: F.avg_pool1d(x, 3, 1, 1),
    "write in place": lambda x, earlier, _: x.clone().index_add_(2, torch.arange(24, device=DEVICE) // 2, earlier),
}
programs = st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 5)), min_size=2, max_size=6)


@pytest.mark.parametrize("build", [rewritten, slow(compiled)])
@settings(max_examples=max(settings().max_examples // 15, 1))
@given(seeds, types, programs, st.integers(2, 40), st.integers(1, 20))
def test_a_graph_is_right_and_a_row_ignores_its_batch(build, seed, dtype, program, batch, tokens):
    def run(x, w):
        results = [x]
        for name, earlier in program:
            results.append(STEPS[name](results[-1], results[earlier % len(results)], w))
        return results[-1]

    torch.compiler.reset()
    torch.manual_seed(seed)
    x, w, row = mixed(batch, tokens, 24, dtype=dtype), mixed(24, 24, dtype=dtype) / 3, seed % batch
    together = build(run, dynamic=True)(x, w)
    assert_accurate(together, run, x, w)
    assert_same_bits(build(run, dynamic=False)(x[row : row + 1].clone(), w), together[row : row + 1])
