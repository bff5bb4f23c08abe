"""The Triton kernels for convolutions, experts and scans, against the CPU's or the plain product's results."""

import pytest
import torch
from support import assert_close_to, assert_same_bits, dtypes, mixed

from bi_compile.kernels.conv.op import convolution
from bi_compile.kernels.matmul.precision import dot_precision
from bi_compile.kernels.scan.op import scan, substitute

GPU = torch.cuda.is_available()
each_dtype = dtypes(torch.bfloat16, torch.float32) if GPU else dtypes(torch.float32)


@pytest.fixture
def chip(triton_device):
    from bi_compile.kernels.runtime.chip import HOPPER, chip_of

    return chip_of(torch.device("cuda", 0)) if GPU else HOPPER


def routed(route, a, b, routes):
    from bi_compile.kernels.matmul.routed_gpu import plan, tile_for

    out = a.new_full((*a.shape[:-1], b.shape[-1]), torch.nan)
    plan(out, a, b, routes, route, precision := dot_precision(a.dtype), tile_for(a, b, route, precision)).run(a.device)
    return out


def plain(chip, a, b):
    from bi_compile.kernels.matmul.gpu import plan
    from bi_compile.kernels.matmul.schedule import reference_tile

    out = a.new_empty(*a.shape[:-1], b.shape[-1])
    plan(out, a, b, None, dot_precision(a.dtype), reference_tile(a.itemsize), chip).run(a.device)
    return out


@each_dtype
@pytest.mark.parametrize("counts", [[2, 0, 1, 0], [70, 0, 3, 130], [600, 1, 0, 300]], ids=str)
def test_experts_have_the_bits_of_the_plain_product(triton_device, chip, dtype, counts):
    a, b = (mixed(*shape, dtype=dtype, device=triton_device) for shape in [(sum(counts) + 2, 160), (4, 72, 160)])
    counts = torch.tensor(counts, device=triton_device)
    ids = torch.arange(4, device=triton_device).repeat_interleave(counts)
    want = torch.stack([plain(chip, a[:-2], matrix) for matrix in b.mT])[ids, torch.arange(len(ids))]
    grouped = routed("grouped", a, b.mT, counts.cumsum(0).int())
    assert_same_bits(grouped, torch.cat([want, want.new_zeros(2, 72)]))
    assert_same_bits(routed("gather", a[-5:-2], b.mT, ids[-3:] - 4), want[-3:])
    missing = routed("gather", a[:3], b.mT, ids.new_tensor([4, 3, -5]))
    assert missing.isnan().all(1).tolist() == [True, False, True]


@each_dtype
@pytest.mark.parametrize("channels, outputs, geometry", [
    (64, 40, [1, 1, 1, 0, 1, 1, 1, 1, 1, 1, 1, 1]),
    (4, 32, [1, 2, 3, 1, 0, 2, 1, 2, 1, 1, 1, 1]),
    (1, 128, [1, 1, 2, 0, 1, 1, 1, 1, 1, 1, 1, 1]),
    (32, 6, [1, 1, 1, 1, -1, 2, 1, 1, 1, 1, 2, 3]),
], ids=["plain", "grouped", "depthwise", "transposed"])  # fmt: skip
def test_convolution(triton_device, chip, dtype, channels, outputs, geometry):
    from bi_compile.kernels.conv.gpu import plan

    shapes = [(3000 if GPU else 2, 2, 5, 6, 64), (outputs, 2, 3, 2, channels), (outputs,)]
    x, weight, bias = (mixed(*shape, dtype=dtype, device=triton_device) for shape in shapes)

    def run(x):
        out = x.new_full((len(x), 2, 3, 4, outputs), torch.nan)
        plan(chip, out, x, weight, bias, tuple(geometry), dot_precision(dtype)).run(x.device)
        return out

    operands = (each.double().cpu() for each in (x[-1:], weight, bias))
    exact = convolution(*operands, [2, 3, 4], *(geometry[i : i + 3] for i in range(0, 12, 3)), False)
    assert_close_to(run(x[-1:]).cpu(), exact, 8)
    assert_same_bits(run(x)[-1:], run(x[-1:]))


@pytest.mark.gpu
@dtypes(torch.bfloat16, torch.float16)
@pytest.mark.parametrize(("shape", "taps", "outputs", "padding", "dilation"), [
    ((37, 1, 14, 14, 64), (1, 3, 3), 200, (0, 1, 1), (1, 1, 1)),
    ((3, 5, 9, 70, 80), (2, 3, 2), 48, (1, 0, 2), (2, 1, 3)),
    ((2, 1, 1, 700, 144), (1, 1, 5), 328, (0, 0, -1), (1, 1, 1)),
])  # fmt: skip
def test_boxes_have_the_bits_of_the_plain_convolution(chip, dtype, shape, taps, outputs, padding, dilation):
    from bi_compile.kernels.conv import boxes_gpu, gpu

    if not chip.runs_gluon:
        pytest.skip("needs Hopper")
    x, weight, bias = (mixed(*each, dtype=dtype) / 64 for each in (shape, (outputs, *taps, shape[4]), (outputs,)))
    x[0, 0, 0, 3, 0] = weight[1, 0, 0, 1, 0] = torch.inf
    size = [n + 2 * pad - (k - 1) * gap for n, pad, k, gap in zip(shape[1:4], padding, taps, dilation, strict=True)]
    geometry, want = (1, 1, 1, *padding, *dilation, 1, 1, 1), x.new_empty(len(x), *size, outputs)
    gpu.plan(chip, want, x, weight, bias, geometry, "ieee").run(x.device)
    assert boxes_gpu.suits(want, x, weight, geometry, chip)
    assert not boxes_gpu.suits(want, x.repeat(1, 1, 1, 1, 2)[..., ::2], weight, geometry, chip)
    for tile in boxes_gpu.TILES:
        got, box = torch.zeros_like(want), boxes_gpu.box_for(want.shape[:4], tile.rows)
        boxes_gpu.plan(chip._replace(processors=2), got, x, weight, bias, geometry, tile, box).run(x.device)
        assert_same_bits(got, want, str(tile))


@pytest.mark.parametrize("kind", ["cumsum", "cumprod", "logcumsumexp"])
def test_scans_equal_the_cpus(triton_device, chip, kind):
    from bi_compile.kernels.scan.gpu import plan_scan

    x = mixed(5, 7, 43, device=triton_device).mT
    x[0, :2], x[1, 9], x[2, 9] = -torch.inf, torch.nan, torch.inf
    out = x.new_empty(x.shape)
    plan_scan(out, x, kind, chip)[0].run(x.device)
    assert_same_bits(out.cpu(), scan(x.cpu(), 1, kind))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("least_parts", "stages"), [(1000, 1), (2, 3)])
def test_guessed_sums_of_long_lines_equal_the_cpus(monkeypatch, triton_device, chip, dtype, least_parts, stages):
    from bi_compile.kernels.scan import gpu

    monkeypatch.setattr(gpu, "LEAST_PARTS", least_parts)
    z = torch.randn(1_128_256 if triton_device == "cuda" else 2500, device=triton_device)
    weights = (6 * z).softmax(0)
    wild = z * (9 * z.flip(0)).exp()  # most of its sums are rounded, and they change their exponent
    lines = [z, weights, weights.sort().values, -weights.sort(descending=True).values, wild, z * -0.0, z, z]
    x = torch.stack(lines, 1)[None].to(dtype)
    x[0, 999, -1], x[0, 999:1001, -2] = torch.nan, torch.inf
    launches = gpu.plan_scan(out := torch.empty_like(x), x, "cumsum", chip)
    for launch in launches:
        launch.run(x.device)
    assert [launch.kernel for launch in launches] == [gpu.sum_long_lines] * stages
    assert_same_bits(out.cpu(), scan(x.cpu(), 1, "cumsum"))


@pytest.mark.parametrize("unit", [False, True])
def test_substitution_equals_the_cpus(triton_device, unit):
    from bi_compile.kernels.scan.gpu import plan_substitution

    lower, b = mixed(2, 21, 21, device=triton_device).mT, mixed(2, 70, 21, device=triton_device).mT
    x = b.new_empty(b.shape)
    plan_substitution(x, b, lower, unit).run(x.device)
    assert_same_bits(x.cpu(), substitute(b.cpu(), lower.cpu(), unit))


@each_dtype
def test_a_ragged_product_is_one_plain_product_for_each_group(triton_device, chip, dtype):
    from bi_compile.kernels.matmul.routed_gpu import plan, tile_for

    a, b = (mixed(300, width, dtype=dtype, device=triton_device) for width in (160, 72))
    out, bounds = a.new_full((3, 160, 72), torch.nan), [(0, 37), (37, 37), (37, 290)]
    ends = torch.tensor([37, 37, 290], device=triton_device)
    plan(out, a.T, b, ends, "ragged", precision := dot_precision(dtype), tile_for(a.T, b, "ragged", precision)).run(
        a.device
    )
    assert_same_bits(list(out), [plain(chip, a[start:end].T, b[start:end]) for start, end in bounds])
