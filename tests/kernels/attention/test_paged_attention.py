"""Paged attention has the bits of the dense operator over each whole request."""

import pytest
import torch
from attention_cases import heads, triton_call, triton_forward
from paged_cases import expected, packed
from support import DEVICE, assert_same_bits, compiled, dtypes, mixed, slow

from bi_compile.kernels.attention.op import attention
from bi_compile.kernels.attention.paged_op import NO_WINDOW, paged_attention, write_pages

GPU = torch.cuda.is_available()
each_dtype = dtypes() if GPU else dtypes(torch.float32)


def by_operator(samples, counts, page, window):
    got = paged_attention(*packed(samples, counts, page), window or NO_WINDOW, None)
    assert_same_bits(got, expected(lambda *x: attention(*x, None, False, None), samples, counts, window))


def by_each_schedule(samples, counts, page, window):
    from bi_compile.kernels.attention import paged_gpu
    from bi_compile.kernels.attention.schedule import schedules
    from bi_compile.kernels.runtime.chip import HOPPER, chip_of

    device = samples[0][0].device
    chip = chip_of(device) if GPU else HOPPER._replace(processors=1)
    q, k, v, *requests = packed(samples, counts, page, lambda *x: paged_gpu.plan_write(chip, *x).run(device))
    want = expected(lambda *x: triton_forward(triton_call(*x))[0], samples, counts, window)
    operands = *(x.transpose(1, 2) for x in (q[None], k, v)), *requests, window or NO_WINDOW, q.shape[2] ** -0.5
    got, plain = torch.empty_like(want), [x for x in schedules(chip, q.itemsize) if not (x.overlapped or x.in_thirds)]
    plans = {x: paged_gpu.plan(chip, x._replace(stages=1) if q.itemsize > 2 else x, got, *operands) for x in plain}
    if chip.runs_gluon and paged_gpu.suits_tokens(*operands[:3]):
        plans["as a mixed step"] = paged_gpu.attend.plan(chip._replace(processors=1), got, *operands)
        for shares in (1, 2, 99):
            sized = chip._replace(processors=shares * len(q) * k.shape[2] // 2)
            plans[f"by tokens, in {shares} shares"] = paged_gpu.plan_tokens(sized, got, *operands)
    for name, launches in plans.items():
        got.fill_(torch.nan)
        for launch in launches:
            launch.run(device)
        assert_same_bits(got, want, name)


@pytest.fixture(params=["operator", "triton"])
def engine(request):
    if request.param == "operator":
        return by_operator, DEVICE
    return by_each_schedule, request.getfixturevalue("triton_device")


@each_dtype
@pytest.mark.parametrize("page, window", [slow(16, None), (7, 100)])
def test_prefill_a_chunk_and_decode_in_one_call(engine, dtype, page, window):
    check, device = engine
    longest = 290 if check is by_each_schedule and not GPU else 900  # past the end of a segment
    lengths, counts = (40, longest, 1, 257, 9), (40, 45, 1, 1, 0)
    check([heads(length, dtype, device, dim=128 if GPU else 32) for length in lengths], counts, page, window)


def test_idle_threads_of_a_cpu_share_a_decode_step(monkeypatch):
    samples = [heads(length, torch.float32, "cpu", dim=40) for length in (500, 3)]
    want = expected(lambda *x: attention(*x, None, False, None), samples, (1, 1), None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    assert_same_bits(paged_attention(*packed(samples, (1, 1), 16), NO_WINDOW, None), want)


@dtypes(torch.bfloat16)
@pytest.mark.parametrize("page, window", [(1, 500), (200, 1), (96, 2)])
def test_any_page_and_window(dtype, page, window):
    by_operator([heads(length, dtype, DEVICE) for length in (1000, 3, 801)], (1000, 3, 1), page, window)


@pytest.mark.parametrize("dim, value_dim", [(3, 5), slow(192, 128), slow(320, 288)])
def test_any_head_size(engine, dim, value_dim):
    check, device = engine
    dtype = torch.bfloat16 if GPU else torch.float32
    check([heads(length, dtype, device, 1, dim, value_dim) for length in (20, 35)], (20, 1), 16, None)


@pytest.mark.gpu
@pytest.mark.parametrize("check", [by_operator, by_each_schedule])
@pytest.mark.parametrize("dtype, group, dim, value_dim, page, window", [
    (torch.bfloat16, 2, 128, 128, 16, None), (torch.float16, 1, 64, 64, 1, 700), (torch.bfloat16, 12, 80, 72, 200, 2),
])  # fmt: skip
def test_decode_at_the_edges_of_tiles_and_segments(check, dtype, group, dim, value_dim, page, window):
    lengths, counts = (1, 64, 65, 256, 257, 1500, *[9] * 5), (1, 1, 2, 1, 1, 1, *[0] * 5)
    sizes = (2 * group, dim), (2, dim), (2, value_dim)
    samples = [[mixed(1, count, length, size, dtype=dtype) for count, size in sizes] for length in lengths]
    check(samples, counts, page, window)


@each_dtype
def test_a_nan_reaches_only_the_rows_that_see_it(engine, dtype):
    check, device = engine
    q, k, v = heads(6, dtype, device, dim=64)
    v[:, :, 2] = torch.nan
    check([(q, k, v)], (6,), 16, 2)


@pytest.mark.slow
def test_more_requests_than_one_search_takes(engine):
    check, device = engine
    few = [heads(length, torch.float32, device, dim=16) for length in (3, 2)]
    check(few * 70, (0, 0) * 62 + (3, 1) * 8, 16, None)


def test_bad_operands_are_named():
    q, *pages, table, starts, lengths = packed([heads(5, torch.float32, DEVICE)], (5,), 4)
    with pytest.raises(RuntimeError, match="starts to have shape"):
        paged_attention(q, *pages, table, starts[1:], lengths, 9, None)
    with pytest.raises(RuntimeError, match="a window of 1 to"):
        paged_attention(q, *pages, table, starts, lengths, 0, None)
    with pytest.raises(RuntimeError, match="contiguous pages"):
        paged_attention(q, *(x[:, ::2] for x in pages), table, starts, lengths, 9, None)


def test_a_graph_writes_to_the_pages_in_place():
    from torch._inductor.utils import run_and_get_code

    def step(k, slots, q, key_pages, value_pages, *requests):
        write_pages(key_pages, value_pages, k * 3, k, slots)
        return paged_attention(q, key_pages, value_pages, *requests, NO_WINDOW, None)

    operands = packed([heads(5, torch.bfloat16, DEVICE)], (5,), 16)
    new, copies = (mixed(1, 2, 32, dtype=torch.bfloat16), operands[3][0, :1] * 16), [x.clone() for x in operands]
    got, (code,) = run_and_get_code(compiled(step), *new, *operands)
    assert_same_bits([got, *operands], [step(*new, *copies), *copies])
    assert not [line for line in code.splitlines() if "empty_strided" in line and "(2, 16, 2, 32)" in line]
