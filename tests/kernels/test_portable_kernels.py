"""Each portable operator, on a GPU or in Triton's interpreter, against the CPU's kernel."""

import math

import pytest
import torch
from attention_cases import causal, heads, padded
from paged_cases import packed
from support import DEVICE, assert_same_bits, changed, dtypes, interpreted, mixed
from torch.utils._pytree import tree_map_only

from bi_compile import set_batch_invariant_mode
from bi_compile.kernels.attention.mask_summary import additive_mask, summarize_mask
from bi_compile.kernels.attention.op import attention, attention_backward, attention_by_head, attention_for_training
from bi_compile.kernels.attention.paged_op import NO_WINDOW, paged_attention
from bi_compile.kernels.attention.window_op import attention_in_window
from bi_compile.kernels.attention.written_out_op import paged_written_out_attention
from bi_compile.kernels.conv.op import convolution
from bi_compile.kernels.matmul.anchored_op import anchored_matmul
from bi_compile.kernels.matmul.op import matmul, sibling_matmul
from bi_compile.kernels.matmul.routed_op import gather_matmul, grouped_matmul, ragged_matmul
from bi_compile.kernels.matmul.segments import SEGMENT
from bi_compile.kernels.runtime.library import PORTABLE

GPU = DEVICE == "cuda"
each_dtype = dtypes(torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu))
on_a_gpu = dtypes(torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu))
WITH_A_GPU_BRANCH = "matmul.op matmul.anchored_op matmul.routed_op conv.op attention.op attention.paged_op"


def values(*shape, dtype):
    return mixed(*shape, dtype=dtype, device="cpu")


def interpret_launches(patch):
    """The interpreter is given a fused multiply-add, and our logarithm."""
    import numpy as np
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from bi_compile.kernels.attention import triton_portable
    from bi_compile.kernels.runtime.chip import Chip
    from bi_compile.kernels.runtime.launch import collected
    from bi_compile.kernels.runtime.launcher import Launcher

    @np.errstate(all="ignore")
    def fused(a, b, c):
        return (a.astype(np.float64) * b + c).astype(np.float32)

    def dot(_, a, b, total, *rest):
        result = total.data
        for k in range(a.data.shape[1]):
            result = fused(a.data[:, k, None], b.data[None, k], result)
        return TensorHandle(result, total.dtype.scalar)

    def launch(self, tensors, *settings):
        token = collected.set([])
        launches = self.plan(Chip((8, 0), 2, 2**17), *tensors, *settings)
        collected.reset(token)
        for each in launches:
            each.run(tensors[0].device)

    patch.setattr(InterpreterBuilder, "create_dot", dot)
    patch.setattr(
        InterpreterBuilder, "create_fma", lambda _, *x: TensorHandle(fused(*(y.data for y in x)), x[2].dtype.scalar)
    )
    patch.setattr(triton_portable, "_log", interpreted(set_batch_invariant_mode()(torch.log)))
    patch.setattr(Launcher, "__call__", launch)
    for module in WITH_A_GPU_BRANCH.split():
        patch.setattr(f"bi_compile.kernels.{module}.on_gpu", lambda _: True)


@pytest.fixture
def check(triton_device):
    def compare(operator, *arguments):
        want = operator(*arguments)
        with pytest.MonkeyPatch.context() as patch:
            if not GPU:
                interpret_launches(patch)
            got = PORTABLE[operator](*tree_map_only(torch.Tensor, lambda x: x.to(triton_device), arguments))
        assert_same_bits(tree_map_only(torch.Tensor, torch.Tensor.cpu, got), want)
        return want

    return compare


@pytest.mark.gpu
@each_dtype
def test_the_usual_kernels_have_other_bits(dtype):
    a, (q, k, v) = values(64, 512, dtype=dtype), heads(200, dtype, "cpu")
    assert changed(*(matmul(x, x.T, None, torch.float32, False).cpu() for x in (a, a.cuda())))
    assert changed(*(attention(q.to(d), k.to(d), v.to(d), None, None, True, None).cpu() for d in ("cpu", "cuda")))


@each_dtype
@pytest.mark.parametrize("rows", [1, 3, 20, 70, *(pytest.param(n, marks=pytest.mark.gpu) for n in (1000, 4100))])
def test_products(check, dtype, rows):
    N, K = (1000, 1168) if GPU else (40, 144)
    a, weight, bias = (values(*shape, dtype=dtype) for shape in [(rows, K), (N, K), (N,)])
    check(matmul, a, weight.T, bias, torch.float32, False)
    check(matmul, a[:, :-3], weight.T.contiguous()[:-3], values(rows, N, dtype=dtype), dtype, False)
    check(sibling_matmul, a, [weight.T, weight[:17].T, weight[8:].T], [], False, False)


@each_dtype
def test_products_keep_subnormals_and_special_values(check, dtype):
    a, b = values(2, 9, 20, dtype=dtype) * torch.finfo(dtype).tiny, values(2, 20, 12, dtype=dtype) / 64
    a[0, 0, 3], a[0, 1, 5], b[1, 0, 0] = math.inf, math.nan, -math.inf
    assert check(anchored_matmul, a, b, None, dtype, False)[0, 2:].any()


def test_segments(check, monkeypatch):
    monkeypatch.setitem(SEGMENT, 4, 64)
    a, b, ends = values(20, 150, dtype=torch.float32), values(2, 150, 24, dtype=torch.float32), torch.tensor([7, 140])
    check(matmul, a, b[0], b[1, 0], a.dtype, False)
    check(anchored_matmul, a[:3].triu(30), b[0], None, a.dtype, False)
    check(grouped_matmul, a, b, ends, False)
    check(ragged_matmul, a, b[0], ends, False)
    image, weight = values(2, 1, 4, 4, 16, dtype=a.dtype), values(8, 1, 3, 3, 16, dtype=a.dtype)
    check(convolution, image, weight, None, [1, 4, 4], [1] * 3, [0, 1, 1], [1] * 3, [1] * 3, False)


@each_dtype
def test_experts(check, dtype):
    a, experts, ends = values(70, 72, dtype=dtype), values(3, 40, 72, dtype=dtype).mT, torch.tensor([5, 5, 60])
    check(grouped_matmul, a, experts, ends, False)
    check(gather_matmul, a[:3], experts, ends % 3, False)
    check(ragged_matmul, a.T, a[:, :24], ends, False)


@each_dtype
@pytest.mark.parametrize(("channels", "spacing"), [(24, 1), (8, 2), (1, 1)], ids=["plain", "transposed", "depthwise"])
def test_convolutions(check, dtype, channels, spacing):
    image, weight, bias = (values(*shape, dtype=dtype) for shape in [(2, 1, 6, 5, 24), (24, 1, 3, 3, channels), (24,)])
    check(convolution, image, weight, bias, [1, 6, 5], [1] * 3, [0, 1, 1], [1] * 3, [1, spacing, 1], False)


def masked(mask, dtype):
    mask = additive_mask(mask, dtype) if mask.dtype == torch.bool else mask
    return mask, summarize_mask(mask), False, None


@each_dtype
def test_attention(check, dtype):
    q, k, v = heads(300 if GPU else 37, dtype, "cpu", dim=40, value_dim=24)
    check(attention, q, k, v, None, None, True, None)
    check(attention, *(x.repeat(80 if GPU else 2, 1, 1, 1) for x in (q[:, :, :1], k, v)), None, None, False, None)
    check(attention_by_head, q[:, :, :1], k, v, None, None, False, 3.0)  # whose weights reach down to 0
    check(attention, q[:, :, :9], k, v, *masked(values(1, 4, 9, k.shape[2], dtype=dtype), dtype))


@on_a_gpu
def test_padding_that_holds_nan_and_a_value_that_is_infinite(check, dtype):
    q, k, v = heads(14, dtype, "cpu")
    v[0, 0, 9, 3] = math.inf
    *rows, mask = padded((q, k, v), causal(14, "cpu"), 5, 2, math.nan)
    assert check(attention, *rows, *masked(mask, dtype))[1, 5:14].isfinite().all()


@on_a_gpu
@pytest.mark.parametrize("window", [None, 400])
def test_rows_of_several_segments(check, dtype, window):
    length, count = (2000, 300) if GPU else (440, 9)
    q, k, v = (x[:, :1] for x in heads(length, dtype, "cpu", dim=16))
    mask = causal(length, "cpu", window)[:, :, -count:]
    check(attention, q[:, :, -count:], k, v, *masked(mask, dtype))
    if GPU and window:
        check(attention_in_window, q[:, :, -count:], k, v, mask, torch.arange(count)[None] + 5000, window, None)


@on_a_gpu
@pytest.mark.parametrize("form", ["causal", "bias and dropout", "ranges"])
def test_gradients_of_attention(check, dtype, form):
    length = 300 if GPU else 35
    q, k, v = heads(length, dtype, "cpu", dim=72 if GPU else 16, value_dim=24)
    window = additive_mask(causal(length, "cpu", 20), dtype)
    seeds = torch.randint(2**31 - 1, (1, length, 4), dtype=torch.int32) if "dropout" in form else None
    settings = {
        "causal": (None, None, True, None),
        "bias and dropout": masked(window + values(1, 4, length, length, dtype=dtype), dtype),
        "ranges": (None, summarize_mask(window), False, 0.3),
    }[form]
    out, lse = check(attention_for_training, q, k, v, *settings, seeds, 0.25)
    lse[0, 3], q[0, :, 3] = math.inf, math.nan
    upstream = torch.randn_like(out).transpose(1, 2), lse.mT, values(1, 4, length, dtype=torch.float32)
    check(attention_backward, q, k, v, *settings, seeds if seeds is None else seeds.mT, 0.25, *upstream, "bias" in form)


def pages_of(lengths, counts, dtype):
    return packed([heads(length, dtype, "cpu") for length in lengths], counts, 16)


@on_a_gpu
@pytest.mark.parametrize("window", [NO_WINDOW, 20])
@pytest.mark.parametrize("counts", [(1, 1, 1), (45, 1, 9)], ids=["decode", "prefill"])
def test_paged_attention(check, dtype, window, counts):
    check(paged_attention, *pages_of((900 if GPU else 70, 1, 30), counts, dtype), window, None)


@pytest.mark.gpu
@on_a_gpu
@pytest.mark.parametrize(("window", "counts"), [(NO_WINDOW, (1, 1, 1)), (20, (45, 1, 9))])
def test_paged_attention_that_is_written_out(check, dtype, window, counts):
    check(paged_written_out_attention, *pages_of((900, 1, 30), counts, dtype), window, 0.2, 9.0, values(4, dtype=dtype))


@pytest.mark.gpu
@dtypes(torch.float32, torch.bfloat16)
def test_quantized_products(dtype):
    from golden import programs

    with set_batch_invariant_mode(portable=True):
        got = programs.quantized_kernels(dtype, "cuda")
    assert_same_bits(tree_map_only(torch.Tensor, torch.Tensor.cpu, got), programs.quantized_kernels(dtype, "cpu"))
