"""The C++ and the Triton matrix products, called directly."""

import functools

import pytest
import torch
from attention_cases import heads
from support import assert_close_to, assert_same_bits, changed, dtypes, mixed

from bi_compile.kernels.attention.op import attention_backward, attention_for_training
from bi_compile.kernels.matmul.anchored_op import anchored_matmul
from bi_compile.kernels.matmul.op import matmul, sibling_matmul
from bi_compile.kernels.runtime import build

GPU = torch.cuda.is_available()


def product(a, b, bias=None):
    return matmul(a, b, bias, a.dtype, False)


@dtypes()
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_output_ignores_the_other_rows_and_columns_and_the_layout(dtype, device):
    a, b, bias = (mixed(*shape, dtype=dtype, device=device) for shape in [(1100, 1040), (1040, 304), (304,)])
    whole = product(a, b, bias)
    assert_close_to(whole, a.double() @ b.double() + bias, 1 if dtype.itemsize == 2 else 16)
    for rows in (1, 2, 7, 16, 17, 33, 65, 129, 257, 513):
        assert_same_bits(product(a[-rows:], b.T.contiguous().T, bias), whole[-rows:], f"{rows} rows")
    assert_same_bits(product(a.T.contiguous().T, b[:, 3:4], bias[3:4]), whole[:, 3:4], "one column")
    assert_same_bits(product(a.view(4, 275, -1), b.expand(4, -1, -1), bias), whole.view(4, 275, -1), "batched")
    pad = torch.nn.functional.pad
    assert_same_bits(product(pad(a, (0, 77)), pad(b, (0, 0, 0, 77)), bias), whole, "zeros after K")


@dtypes()
@pytest.mark.parametrize("K", [0, 33, 768, 801])
def test_a_cpu_has_one_result_at_every_edge_of_its_blocks(monkeypatch, dtype, K):
    """The reference takes a row at a time, and gathers its columns."""
    a, b = mixed(1027, K, dtype=dtype, device="cpu"), mixed(K, 163, dtype=dtype, device="cpu")
    strided = torch.stack([b, b], 2)[..., 0]
    want = torch.cat([product(row[None], strided) for row in a[-55:]])
    for threads in (1, 3, 16):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        for rows, columns in [(1, 163), (5, 1), (6, 128), (7, 17), (8, 33), (9, 163), (13, 97), (55, 64), (1027, 163)]:
            left, right = a[-rows:], b[:, :columns]
            for operands in ((left, right.T.contiguous().T), (left.T.contiguous().T, right)):
                assert_same_bits(product(*operands)[-55:], want[-rows:, :columns], (threads, rows, columns))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 40, 2000])
def test_our_thirds_are_tritons_at_the_ends_of_float32(rows):
    from bi_compile.kernels.matmul.gpu import plan
    from bi_compile.kernels.matmul.schedule import reference_tile
    from bi_compile.kernels.runtime.chip import chip_of

    a, b = mixed(rows, 1040), mixed(1024, 1040)
    b[:6] *= torch.tensor([1e-44, 1e-39, 1e-36, 1e-31, 1e35, 0], device="cuda")[:, None]
    b[6:11, 7] = torch.tensor([torch.inf, -torch.inf, torch.nan, 3.4e38, -0.0])
    for left, right in ((a, b.T), (b[:16].repeat(rows, 1)[: max(rows, 16)], b.T)):
        want = left.new_empty(len(left), len(b))
        plan(want, left, right, None, "bf16x6", reference_tile(4), chip_of(a.device)).run(a.device)
        assert_same_bits(product(left, right), want)


def test_stock_products_do_follow_the_other_rows():
    a, b = mixed(300, 1040), mixed(1040, 304)
    assert changed(a[:1] @ b, (a @ b)[:1]) > 0


@pytest.mark.parametrize("dtype, tf32", [
    pytest.param(torch.bfloat16, False, marks=pytest.mark.gpu),
    pytest.param(torch.float32, True, marks=pytest.mark.gpu),
    (torch.float16, False), (torch.float32, False), (torch.float64, False),
], ids=str)  # fmt: skip
@pytest.mark.parametrize("transposed", [True, False], ids=["weights", "rows"])
def test_tiles_agree(triton_device, dtype, tf32, transposed):
    from bi_compile.kernels.matmul.gpu import plan
    from bi_compile.kernels.matmul.precision import dot_precision
    from bi_compile.kernels.matmul.schedule import tiles
    from bi_compile.kernels.runtime.chip import HOPPER, chip_of

    chip, precision = chip_of(torch.device("cuda", 0)) if GPU else HOPPER, dot_precision(dtype, tf32)
    M, N, K = (300, 528, 552) if GPU else (20, 40, 40)
    a, b, bias = (mixed(*shape, dtype=dtype, device=triton_device) for shape in [(M, K), (K, N), (N,)])

    def run(tile, a, b, bias):
        out, b = a.new_full((M, N), torch.nan), b.T.contiguous().T if transposed else b
        plan(out, a, b, bias.expand(M, N), precision, tile, chip).run(a.device)
        return out

    # These terms cancel and leave the accumulator's rounding errors, which a 16-bit result would otherwise hide.
    left, right, tiny = torch.cat([a, a], 1), torch.cat([b, -b]), bias * 1e-6
    choices, roundings = tiles(chip, dtype.itemsize), 1 if dtype.itemsize == 2 else 2**14 if tf32 else 32
    want = run(choices[0], left, right, tiny)
    assert changed(run(choices[0], left.flip(1), right.flip(0), tiny), want) > 0
    for tile in choices:
        assert_same_bits(run(tile, left, right, tiny), want, tile)
        assert_close_to(run(tile, a, b, bias), a.double() @ b.double() + bias, roundings)


@pytest.mark.parametrize("widths, biased", [((144, 40, 48), True), ((64, 200), False)], ids=["three", "two"])
def test_siblings_have_the_bits_of_single_products(triton_device, widths, biased):
    from bi_compile.kernels.matmul.gpu import plan, plan_siblings
    from bi_compile.kernels.matmul.schedule import FEW_ROWS
    from bi_compile.kernels.runtime.chip import HOPPER, chip_of

    chip, a = chip_of(torch.device("cuda", 0)) if GPU else HOPPER, mixed(19, 1040, dtype=torch.float16)
    products = [
        (a.new_full((19, N), torch.nan), mixed(N, 1040, dtype=a.dtype).T, mixed(N, dtype=a.dtype) if biased else None)
        for N in widths
    ]
    plan_siblings(a, products, "ieee", FEW_ROWS[2], chip).run(a.device)
    for out, b, bias in products:
        plan(want := torch.empty_like(out), a, b, bias, "ieee", FEW_ROWS[-1], chip).run(a.device)
        assert_same_bits(out, want)


@dtypes()
@pytest.mark.parametrize("rows", [1, 7, 50])
def test_siblings_on_a_cpu_have_the_bits_of_single_products_on_any_threads(dtype, rows, monkeypatch):
    """The last matrix has another layout, and a thread's share of the outputs may span all three."""
    a, *weights = (mixed(*shape, dtype=dtype, device="cpu") for shape in [(rows, 500), (200, 500), (3, 500), (500, 77)])
    for matrices in ([weights[0].T, weights[1].T], [weights[0].T, weights[1].T, weights[2]]):
        biases = [mixed(b.shape[1], dtype=dtype, device="cpu") for b in matrices]
        want = [product(a, *each) for each in zip(matrices, biases, strict=True)]
        for threads in (1, 3, 16):
            monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            assert_same_bits(sibling_matmul(a, matrices, biases, False, False), want, threads)


@pytest.mark.gpu
@pytest.mark.parametrize("is_tall", [True, False])
@pytest.mark.parametrize("rows", [1, 16, 32])
def test_a_narrow_stream_passes_its_check_with_either_instruction(rows, is_tall, monkeypatch):
    from bi_compile.kernels.matmul import gpu, schedule
    from bi_compile.kernels.runtime.chip import chip_of

    a, b = mixed(64, 4160, dtype=torch.bfloat16), mixed(1000, 4160, dtype=torch.bfloat16).T
    if not chip_of(a.device).runs_gluon or is_tall > schedule.NARROW_CAN_BE_TALL:
        pytest.skip("this GPU or this Triton has no such kernel")
    monkeypatch.setattr(schedule, "NARROW_CAN_BE_TALL", is_tall)
    (launch,) = gpu._one.plan(chip_of(a.device), out := a.new_empty(rows, 1000), a[:rows], b, None, "ieee")
    launch.run(a.device)
    assert launch.options["IS_TALL"] == is_tall
    assert_same_bits(out, product(a, b)[:rows])


@pytest.mark.gpu
@pytest.mark.parametrize("N", [1000, 2000, 4000])
def test_one_float32_row_passes_its_check_and_keeps_the_bits_of_unusual_values(N):
    from bi_compile.kernels.matmul import gpu
    from bi_compile.kernels.runtime.chip import chip_of

    a, b = mixed(64, 4112), mixed(N, 4112).T
    a[1, 700], a[2], a[3], b[3000, 7], b[:, 8] = torch.inf, a[2] * 1e-38, -0.0, -torch.inf, 0.0
    (launch,) = gpu._one.plan(chip := chip_of(a.device), a.new_empty(1, N), a[:1], b, None, "bf16x6")
    assert ("ROUND" in launch.options) == chip.runs_gluon
    assert_same_bits(torch.cat([product(row[None], b) for row in a[:4]]), product(a, b)[:4])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype, rows, widths, depth, biased", [
    (torch.bfloat16, 1, (144, 40, 49), 4160, True), (torch.bfloat16, 8, (33,), 192, False),
    (torch.float16, 9, (4300, 64), 2112, False), (torch.bfloat16, 17, (9000,), 1216, True),
    (torch.float16, 32, (72, 8), 6144, True), (torch.bfloat16, 3, (5000, 5000), 2048, False),
    (torch.float32, 1, (144, 41, 49), 4160, True), (torch.float32, 1, (1500,), 2064, False),
    (torch.float32, 1, (4300, 9), 9040, True),
])  # fmt: skip
def test_few_rows_have_the_bits_of_many(dtype, rows, widths, depth, biased):
    """The two halves of the terms cancel, and leave the accumulator's rounding errors. One column is NaN."""
    a, weights = mixed(64, depth // 2, dtype=dtype).repeat(1, 2), [mixed(N, depth // 2, dtype=dtype) for N in widths]
    matrices, biases = [torch.cat([x, -x], 1).T for x in weights], [mixed(N, dtype=dtype) * 1e-4 for N in widths]
    matrices[0][:, 5] = torch.nan
    pairs = [(b, bias if biased else None) for b, bias in zip(matrices, biases, strict=True)]
    for out_dtype in (torch.float32, dtype):
        want = [matmul(a, *each, out_dtype, False)[:rows] for each in pairs]
        assert_same_bits([matmul(a[:rows], *each, out_dtype, False) for each in pairs], want)
    for settled in (False, True):
        torch.cuda.synchronize()
        assert_same_bits(sibling_matmul(a[:rows], matrices, biases * biased, False, settled), want)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 300])
def test_a_repeated_launch_follows_its_tensors_their_alignment_and_the_stream(rows):
    stream, size = torch.cuda.Stream(), rows * 512
    for offset in (0, 0, 8, 1, 1, 0):
        memory = mixed(2, size + 8, dtype=torch.bfloat16)[:, offset : offset + size]
        a, b = memory[0].view(rows, 512), memory[offset % 2].view(rows, 512).T
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            got = product(a, b), *sibling_matmul(a, [b, b], [], False, False)
        stream.synchronize()
        for each in got:
            assert_close_to(each, a.double() @ b.double(), 1)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="has one build only")
@pytest.mark.parametrize("capability", ["AVX2", "DEFAULT"])
def test_every_cpu_build_gives_the_same_bits(capability, monkeypatch):
    a, b = mixed(37, 300, device="cpu"), mixed(300, 70, device="cpu")
    long = mixed(3, 2**14 + 99, device="cpu").triu(1)
    q, k, v = heads(600, torch.float32, "cpu")
    window = torch.ones(600, 600, dtype=torch.bool).tril().triu(-400)[None, None]

    def attended(dtype, mask):
        operands = *(t.to(dtype) for t in (q, k, v)), mask, None, mask is None, None, None, 0.0
        out, lse = (t.transpose(1, 2) for t in attention_for_training(*operands))
        return out, lse, attention_backward(*operands, out, lse, lse.sin(), False)

    def results():
        return [anchored_matmul(long, long.T, None, long.dtype, False)] + [
            (product(x.to(dtype), b.to(dtype)), attended(dtype, mask))
            for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)
            for x, mask in ((a, None), (a[:1], window))
        ]

    with monkeypatch.context() as patch:
        patch.setattr(build, "load", functools.partial(build.load, capability=capability))
        other = results()
    assert_same_bits(other, results())


def test_a_single_row_streams_whatever_stride_inductor_gives_it():
    pytest.importorskip("triton")
    from bi_compile.kernels.matmul.gpu import describe
    from bi_compile.kernels.runtime.chip import HOPPER

    row, weight = torch.empty(512).as_strided((1, 512), (0, 1)), torch.empty(64, 512)
    assert describe(torch.empty(1, 64), row, weight.T, HOPPER).streams
    assert not describe(torch.empty(1, 64), row[:, 1:], weight.T[1:], HOPPER).streams


@pytest.mark.parametrize("scale", [1, 2.0**-55, 2.0**-66, 2.0**-130, 2.0**63, torch.inf])
@pytest.mark.parametrize(("M", "N", "K"), [(1, 33, 7), (29, 70, 1001), (250, 16, 384), (13, 130, 1700)])
def test_a_cpu_gives_bfloat16_terms_the_bits_of_float32_ones(scale, M, N, K):
    """Some take them in pairs, by an instruction that flushes subnormals. The late terms decide whether it may."""
    a, b = (torch.randn(size, K).sign() * (1 + torch.rand(size, K)) for size in (M, N))
    for x in (a, b):
        x[-1] *= torch.arange(K) >= K - 5
        x[-1, -5:] *= scale
    a, b = a.bfloat16(), b.bfloat16().T
    product = functools.partial(torch.ops.bi_compile.matmul, bias=None, out_dtype=torch.float32, tf32=False)
    assert_same_bits(product(a, b), product(a.float(), b.float()))


@pytest.mark.parametrize("K", [5, 16, 37])
@pytest.mark.parametrize("N", [15, 16, 45, 300])
def test_one_or_two_rows_on_a_cpu_have_the_bits_of_many_whatever_columns_are_left_over(N, K):
    a, weight = (mixed(rows, K, dtype=torch.bfloat16, device="cpu") for rows in (9, N))
    want = matmul(a, weight.T, None, torch.float32, False)
    for M in (1, 2, 3):
        assert_same_bits(matmul(a[:M], weight.T, None, torch.float32, False), want[:M], f"{M} rows")
