"""The C++ and the Triton attention kernels, called directly."""

import pytest
import torch
from attention_cases import causal, heads, padded, reference, triton_call, triton_forward
from support import assert_close_to, assert_same_bits, changed, dtypes, mixed

from bi_compile.kernels.attention.op import attention, attention_for_training

GPU = torch.cuda.is_available()
LENGTH = 600 if GPU else 290  # past the end of a segment
each_dtype = dtypes() if GPU else dtypes(torch.float32)


def run_triton(q, k, v, mask=None, is_causal=False, schedule=None):
    return triton_forward(triton_call(q, k, v, mask, is_causal), schedule)[0].transpose(1, 2)


def run_cpp(q, k, v, mask=None, is_causal=False):
    return attention(q, k, v, mask, None, is_causal, None).transpose(1, 2)


@pytest.fixture(params=["cpp", "triton"])
def engine(request):
    return (run_cpp, "cpu") if request.param == "cpp" else (run_triton, request.getfixturevalue("triton_device"))


@each_dtype
def test_a_causal_sample_has_one_result(engine, dtype):
    run, device = engine
    (q, k, v), mask = heads(LENGTH, dtype, device), causal(LENGTH, device)
    alone = run(q, k, v, is_causal=True)
    assert_close_to(alone, reference(q, k, v, mask), 8)
    assert_same_bits(run(q, k, v, (~mask).to(dtype) * torch.finfo(dtype).min), alone, "additive")
    for left, right, filler in [(37, 5, torch.nan), (1, 0, torch.finfo(dtype).max)]:
        got = run(*padded((q, k, v), mask, left, right, filler))
        assert_same_bits(got[1:, :, left : left + LENGTH], alone, f"padding of {filler}")
    for start, stop in [(0, 1), (63, 64), (256, 257), (LENGTH - 1, LENGTH), (250, 270)]:
        got = run(q[:, :, start:stop], k, v, mask[:, :, start:stop])
        assert_same_bits(got, alone[:, :, start:stop], f"queries {start}:{stop}")


@each_dtype
def test_a_sliding_window_and_packed_documents_ignore_their_place(engine, dtype):
    run, device = engine
    tensors, mask = heads(90, dtype, device), causal(90, device, window=20)
    alone = run(*tensors, mask)
    assert_close_to(alone, reference(*tensors, mask), 8)
    assert_same_bits(run(*padded(tensors, mask, 11, 3, 1.0))[1:, :, 11:101], alone, "window")
    packed = run(*(x.repeat(1, 1, 2, 1) for x in tensors), torch.block_diag(mask[0, 0], mask[0, 0])[None, None])
    assert_same_bits(packed, alone.repeat(1, 1, 2, 1), "packed")


@each_dtype
@pytest.mark.parametrize("dim, value_dim", [(3, 5), (80, 80), (192, 128), (320, 288)])
def test_any_head_size_with_a_bias_and_a_blind_row(engine, dtype, dim, value_dim):
    run, device = engine
    tensors, bias = heads(40, dtype, device, 1, dim, value_dim), mixed(1, 4, 40, 40, dtype=dtype, device=device)
    bias[:, :, 7] = bias[:, 1, :, 20:30] = -torch.inf
    got = run(*tensors, bias)
    assert_close_to(got, reference(*tensors, bias), 8)
    assert_same_bits(run(tensors[0][:, :, 9:10], *tensors[1:], bias[:, :, 9:10]), got[:, :, 9:10])


def test_a_later_nan_does_not_reach_earlier_rows(engine):
    run, device = engine
    q, k, v = heads(40, torch.float32, device)
    before = run(q, k, v, is_causal=True)
    v[:, :, 30] = torch.nan
    after = run(q, k, v, is_causal=True)
    assert_same_bits(after[:, :, :30], before[:, :, :30])
    assert after[:, :, 30:].isnan().all()


@pytest.mark.parametrize("filler", [torch.nan, 6e4])
def test_tiles_that_are_read_whole_ignore_what_the_padding_holds(triton_device, filler):
    from bi_compile.kernels.attention.schedule import Schedule

    tensors, mask, tall = (
        heads(90, torch.float16, triton_device, dim=80),
        causal(90, triton_device),
        Schedule(64, 4, 2, False),
    )
    want = run_triton(*tensors, mask, schedule=Schedule(16, 4, 2, False))
    assert_same_bits(run_triton(*padded(tensors, mask, 11, 40, filler), schedule=tall)[1:, :, 11:101], want)


@each_dtype
@pytest.mark.parametrize("dim", [64, 128, 256] if GPU else [16])
@pytest.mark.parametrize("biased", [False, True], ids=["causal", "biased"])
def test_schedules_agree(triton_device, dtype, dim, biased):
    from bi_compile.kernels.attention.schedule import schedules
    from bi_compile.kernels.runtime.chip import HOPPER, chip_of

    chip = chip_of(torch.device("cuda", 0)) if GPU else HOPPER
    q, k, v = heads(LENGTH, dtype, triton_device, dim=dim)
    mask = mixed(1, 4, 40, LENGTH, dtype=dtype, device=triton_device) if biased else causal(LENGTH, triton_device)
    choices = [each for each in schedules(chip, dtype.itemsize) if GPU or not each.overlapped]
    first, *others = (run_triton(q[:, :, -40:], k, v, mask[:, :, -40:], schedule=each) for each in choices)
    assert others
    for schedule, got in zip(choices[1:], others, strict=True):
        assert_same_bits(got, first, schedule)


@dtypes(torch.float32, torch.bfloat16)
@pytest.mark.parametrize("value_dim", [5, 40, 128])
def test_idle_threads_share_the_columns_of_the_values(dtype, value_dim, monkeypatch):
    """Over two segments. One value is NaN, where only the last query sees it."""
    q, k, v = heads(500, dtype, "cpu", 1, 32, value_dim)
    v[:, :, -1, -1], results = torch.nan, []
    for threads in (1, 5, 16, 64):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        operands = q[:, :, -2:], k, v, causal(500, "cpu")[:, :, -2:], None, False, None, None, 0.0
        results.append(attention_for_training(*operands))
    assert_same_bits(results[1:], results[:1] * 3)


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "value_dim"), [(32, 32), (64, 48), (80, 80), (192, 128)])
def test_many_float32_rows_go_through_thirds_and_have_the_bits_of_few(dim, value_dim):
    from bi_compile.kernels.attention import gpu
    from bi_compile.kernels.runtime.chip import chip_of

    q, k, v, mask = padded(heads(290, torch.float32, "cuda", 1, dim, value_dim), causal(290, "cuda"), 37, 5, torch.nan)
    many = [x.repeat(16, 1, 1, 1) for x in (q, k, v, mask)]
    call, chip, want = triton_call(*many), chip_of(q.device), run_triton(q, k, v, mask)
    launches = gpu._forward.plan(chip, want.new_empty(32, 332, 4, value_dim), None, *call)
    assert {each.options["PRECISION"] for each in launches} == {"thirds" if chip.runs_gluon else "bf16x6"}
    assert_same_bits(attention(*many, None, False, None).transpose(1, 2)[-1, :, 37:-5], want[-1, :, 37:-5])


@pytest.mark.gpu
@dtypes(torch.bfloat16, torch.float16)
@pytest.mark.parametrize("count, dim, value_dim", [(8, 128, 128), (2, 64, 64), (14, 80, 80), (12, 128, 64)])
def test_the_overlapped_schedule_agrees_on_every_kind_of_mask(dtype, count, dim, value_dim):
    """Each program takes several jobs. The last row tile is not full, and 7 or 6 heads do not divide one."""
    from bi_compile.kernels.attention.schedule import Schedule

    _, k, v = heads(1100, dtype, "cuda", 1, dim, value_dim)
    tensors = mixed(1, 1100, count, dim, dtype=dtype).transpose(1, 2), k, v
    documents = torch.block_diag(*(causal(length, "cuda")[0, 0] for length in (700, 400)))[None, None]
    calls = {
        "unmasked": triton_call(*tensors),
        "infinite value": triton_call(*tensors[:2], v.index_fill(2, torch.tensor(300, device="cuda"), torch.inf)),
        "causal": triton_call(*tensors, is_causal=True),
        "window": triton_call(*tensors, causal(1100, "cuda", window=400)),
        "packed": triton_call(*tensors, documents),
        "padded": triton_call(*padded(tensors, causal(1100, "cuda"), 237, 50, 1.0)),
        "padded with NaN": triton_call(*padded(tensors, causal(1100, "cuda"), 237, 50, torch.nan)),
    }
    for name, call in calls.items():
        plain, overlapped = (triton_forward(call, Schedule(64, 4, 2, False, each), 5) for each in (False, True))
        assert_same_bits(overlapped, plain, name)


def test_stock_attention_does_follow_its_padding():
    tensors, mask = heads(LENGTH, torch.float32, "cpu"), causal(LENGTH, "cpu")
    stock = torch.nn.functional.scaled_dot_product_attention
    got = stock(*padded(tensors, mask, 37, 5, 1.0), enable_gqa=True)[1:, :, 37 : 37 + LENGTH]
    assert changed(got, stock(*tensors, mask, enable_gqa=True)) > 0


@each_dtype
def test_a_cache_of_one_window_gives_the_bits_of_the_whole_pass(triton_device, dtype):
    from bi_compile.kernels.attention import window_op

    def from_the_cache(start, stop):
        kept, positions = slice(start - 44, stop), torch.arange(start, stop, device=triton_device)[None]
        operands = q[:, :, start:stop], k[:, :, kept], v[:, :, kept], mask[:, :, start:stop, kept]
        if GPU:
            return window_op.attention_in_window(*operands, positions, 45, None), operands
        call = triton_call(operands[0], *window_op.with_room_for_anchors(*operands[1:]))
        return triton_forward(call._replace(summary=window_op.anchored(call.summary, positions, 45)))[0], operands

    (q, k, v), mask = heads(LENGTH, dtype, triton_device, dim=16), causal(LENGTH, triton_device, window=45)
    whole = run_triton(q, k, v, mask).transpose(1, 2)
    for start, stop in [(44, 45), (45, 46), (LENGTH - 1, LENGTH), (250, 270)]:
        got, operands = from_the_cache(start, stop)
        assert_same_bits(got, whole[:, start:stop], f"queries {start}:{stop}")
    assert changed(run_triton(*operands).transpose(1, 2), got), "without the positions, the tiles should be others"
