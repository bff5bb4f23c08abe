"""Paged attention with soft caps and sinks has the bits of the steps that a model writes out."""

import pytest
import torch
from paged_cases import expected, packed
from support import DEVICE, assert_same_bits, compiled, interpreted, mixed

from bi_compile import set_batch_invariant_mode
from bi_compile.kernels.attention import written_out_op
from bi_compile.kernels.attention.paged_op import NO_WINDOW
from bi_compile.kernels.attention.written_out_op import TYPES, paged_written_out_attention
from bi_compile.kernels.matmul.segments import SEGMENT

SCALE = 0.11


def dense(q, k, v, visible, cap, sinks):
    with set_batch_invariant_mode():
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q @ k.mT * SCALE
        scores = scores if cap is None else (scores / cap).tanh() * cap
        scores = scores.masked_fill(~visible, torch.finfo(q.dtype).min)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
            scores = scores - scores.amax(3, keepdim=True)
        return (scores.softmax(3)[..., : k.shape[2]] @ v).transpose(1, 2)


def sample(length, dtype, heads=(6, 2), dims=(64, 64), size=2):
    """With zeros, which move the anchors of both products. Large scores give weights of 0 too."""
    shapes = (heads[0], length, dims[0]), (heads[1], length, dims[0]), (heads[1], length, dims[1])
    return [((x := torch.randn(1, *shape)) * (x.abs() > 0.1) * size).to(DEVICE, dtype) for shape in shapes]


def check(samples, counts, page=16, window=None, cap=None, has_sinks=False, attend=paged_written_out_attention):
    q = samples[0][0]
    sinks = torch.randn(q.shape[1]).to(q) * 4 if has_sinks else None
    got = attend(*packed(samples, counts, page), window or NO_WINDOW, SCALE, cap, sinks)
    assert_same_bits(got, expected(lambda *x: dense(*x, cap, sinks), samples, counts, window))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(("cap", "has_sinks"), [(None, False), (3.0, False), (None, True), (30.0, True)])
def test_prefill_a_chunk_and_decode(dtype, cap, has_sinks):
    samples = [sample(length, dtype, size=size) for length, size in ((300, 2), (1, 1), (150, 9), (77, 1))]
    for window in (None, 100):
        check(samples, (1, 1, 1, 1), 16, window, cap, has_sinks)
        check(samples, (70, 1, 150, 2), 16, window, cap, has_sinks)


@pytest.mark.parametrize(("heads", "dims", "page"), [((8, 1), (256, 256), 7), ((3, 3), (40, 24), 1)])
def test_other_heads_and_pages(heads, dims, page):
    samples = [sample(length, torch.bfloat16, heads, dims) for length in (200, 9)]
    for counts, window in (((1, 1), 1), ((1, 1), None), ((130, 9), 33)):
        check(samples, counts, page, window, 5.0, True)


def test_a_cpu_takes_its_tiles_in_parts(monkeypatch):
    monkeypatch.setattr(written_out_op, "MOST_KEYS", 256)
    check([sample(length, torch.bfloat16) for length in (201, 90, 91, 92)], (190, 1, 1, 1), 16, None, 30.0, True)


@pytest.mark.parametrize("tiles", ["DECODE", "PREFILL"])
@pytest.mark.parametrize(("window", "cap", "has_sinks"), [(None, 9.0, False), (20, None, True)])
def test_each_tile_of_the_gpu_and_a_step_in_parts(monkeypatch, triton_device, tiles, window, cap, has_sinks):
    from bi_compile.kernels.attention import triton_written_out as kernels
    from bi_compile.kernels.attention import written_out_gpu as gpu
    from bi_compile.kernels.runtime.chip import HOPPER, chip_of

    def ours(x, code):
        with set_batch_invariant_mode():
            return x.exp() if code == kernels.EXP else x.tanh()

    def attend(q, k, v, table, starts, lengths, window, scale, cap, sinks):
        out = torch.full_like(q, torch.nan)
        operands = out, q, k, v, sinks, table, starts, lengths, window, scale, cap, "ieee"
        for launch in gpu.plan(chip, getattr(gpu, tiles), *operands):
            launch.run(q.device)
        return out

    chip = chip_of(torch.device(DEVICE, 0)) if DEVICE == "cuda" else HOPPER._replace(processors=1, capability=(8, 0))
    if DEVICE == "cpu":
        monkeypatch.setattr(kernels, "_ours", interpreted(ours))
        monkeypatch.setattr(kernels, "on_grid", interpreted(lambda x, _: (x * 2.0**35).round().long()))
    monkeypatch.setattr(gpu, "MOST_SCRATCH", 2 * 3 * 128 * 17)
    samples = [sample(length, torch.float16, (3, 1), (32, 32), size=1) for length in (70, 1, 30)]
    check(samples, (14, 1, 5), 16, window, cap, has_sinks, attend)


def test_more_keys_than_a_segment_has():
    q, k, v = sample(SEGMENT[4] + 300, torch.float32, (2, 1), (16, 16), size=1)
    pages, places = (
        [x[0].transpose(0, 1).unflatten(0, (-1, 4)) for x in (k, v)],
        torch.arange(len(k[0, 0]), device=DEVICE),
    )
    requests = places[None, : len(pages[0])], places[:2], places[-1:] + 1
    got = paged_written_out_attention(q[0, None, :, -1], *pages, *requests, NO_WINDOW, SCALE, None, None)
    assert_same_bits(got, dense(q[:, :, -1:], k, v, places >= 0, None, None)[0])


def test_in_a_graph():
    attend = compiled(lambda *operands: paged_written_out_attention(*operands))
    check([sample(40, torch.bfloat16)], (9,), 16, 20, 30.0, True, attend)


@pytest.mark.parametrize("sinks", [lambda: mixed(5), lambda: mixed(6, dtype=torch.float16)])
def test_sinks_that_do_not_fit_are_refused(sinks):
    with pytest.raises(RuntimeError, match="paged_written_out_attention expected"):
        paged_written_out_attention(*packed([sample(4, torch.float32)], (4,), 4), NO_WINDOW, SCALE, None, sinks())
