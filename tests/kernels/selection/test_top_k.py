"""The kernels for `topk` give the start of the stable sort."""

import functools

import pytest
import torch
from support import DEVICE, assert_same_bits, compiled, dtypes, mixed, slow

from bi_compile.kernels.runtime import build
from bi_compile.kernels.selection.op import top_k


def as_integers(x):
    return x.view(getattr(torch, f"int{8 * x.itemsize}"))


def hard_rows(size, dtype, device):
    x = mixed(10, size, dtype=dtype, device="cpu")
    x[1], x[2], x[3], x[4] = x[1].round().clamp(max=0), -torch.inf, x[3].sort().values, x[4].round()
    x[2, -3:-1], x[5, ::777], x[5, 1::300] = 1, torch.nan, torch.inf
    bits = as_integers(x)
    bits[5, 5::400], bits[5, 6::500] = -2, torch.iinfo(bits.dtype).max  # two other NaNs
    x[6, size // 2 :], x[7], x[8, -70:] = torch.nan, -x[7].abs() - 1, x[8, -70:] + 50
    return x.to(device)


def by_sorting(x, k):
    return [each[..., :k] for each in x.sort(stable=True, descending=True)]


def by_sorting_bits(x, k):
    """What a GPU's sort does, on any device."""
    bits = as_integers(x)
    order = by_sorting(bits.sign() * (bits & torch.iinfo(bits.dtype).max), k)[1]
    return [x.gather(-1, order), order]


@dtypes()
@pytest.mark.parametrize("capability", [None, "DEFAULT"], ids=["widest", "narrowest"])
def test_the_cpu_kernel(monkeypatch, capability, dtype):
    monkeypatch.setattr(build, "load", functools.partial(build.load, capability=capability))
    for size, k in [(1, 1), (9, 0), (67, 67), (1031, 1), (5000, 700), (70_001, 50)]:
        x = hard_rows(size, dtype, "cpu")
        for each in (x, x.T.contiguous().T, x.view(2, 5, -1).transpose(0, 1), x[0], x[:0]):
            assert_same_bits(top_k(each, k), by_sorting(each, k))


@pytest.mark.parametrize(
    ("dtype", "size", "k"),
    [(torch.float32, 1024, 128), (torch.bfloat16, 1031, 1), (torch.float16, 2500, 50), slow(torch.float32, 70_001, 50)],
)
def test_the_gpu_kernels(triton_device, dtype, size, k):
    from bi_compile.kernels.selection import gpu

    x = hard_rows(size, dtype, triton_device)
    x = x if dtype == torch.float32 else x.T.contiguous().T
    got = x.new_zeros(len(x), k), x.new_zeros(len(x), k, dtype=torch.long)
    assert gpu.fits(x, k)
    for launch in gpu.plan(*got, x):
        launch.run(x.device)
    assert_same_bits(got, by_sorting_bits(x, k))


@pytest.mark.gpu
@dtypes()
@pytest.mark.parametrize(("size", "k"), [(128_256, 50), (50_257, 128), (2**21, 16), (5000, 129), (1000, 3)])
def test_a_gpu_selects_or_sorts_in_a_cuda_graph(dtype, size, k):
    x, graph = mixed(10, size, dtype=dtype), torch.cuda.CUDAGraph()
    top_k(x, k)
    with torch.cuda.graph(graph):
        got = top_k(x, k)
    x.copy_(hard_rows(size, dtype, "cuda"))
    graph.replay()
    assert_same_bits(got, by_sorting(x, k))


def test_one_graph_serves_all_sizes():
    run = compiled(lambda x: x.topk(7), dynamic=True)
    run(mixed(3, 2000))
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in (40, 3000):
            x = hard_rows(size, torch.float32, DEVICE)
            assert_same_bits(list(run(x)), by_sorting(x, 7))


@torch.enable_grad()
def test_the_gradient_goes_to_the_chosen_elements():
    x, weights = mixed(3, 2000).round().requires_grad_(), mixed(3, 7)
    (compiled(lambda x: x.topk(7).values)(x) * weights).sum().backward()
    assert_same_bits(x.grad, torch.zeros_like(x).scatter(1, by_sorting(x.detach(), 7)[1], weights))
