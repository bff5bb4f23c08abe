"""A fast schedule is taken only after it has given the plain one's bits, and the verdict is kept on disk."""

import types

import pytest
import torch
from support import assert_same_bits, mixed

pytest.importorskip("triton")
from bi_compile.kernels.attention import backward_gpu, paged_gpu
from bi_compile.kernels.attention import gpu as attention
from bi_compile.kernels.attention.paged_op import NO_WINDOW
from bi_compile.kernels.conv import gpu as convolution
from bi_compile.kernels.matmul import anchored_gpu, routed_gpu
from bi_compile.kernels.matmul import gpu as products
from bi_compile.kernels.matmul.schedule import reference_tile
from bi_compile.kernels.runtime import first_use

ops = torch.ops.bi_compile
LAUNCHERS = attention._forward, paged_gpu.attend, convolution._launcher, products._one, routed_gpu._launcher
LAUNCHERS += backward_gpu._launcher, anchored_gpu.in_one_launch
ON_A_GPU = types.SimpleNamespace(is_cpu=False, is_cuda=True, is_meta=False, get_device=lambda: 0)


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    def start():
        monkeypatch.setattr(first_use, "_verdicts", {})
        for each in LAUNCHERS:
            monkeypatch.setattr(each, "known", {})

    monkeypatch.setattr(first_use, "_folder", lambda _: tmp_path / "checks")
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    start()
    return start


def is_sound(case, check, **settings):
    return first_use.is_sound(ON_A_GPU, (case,), check, **settings)


def test_verdicts_outlast_the_process_unless_their_file_is_damaged(new_process, tmp_path):
    assert (is_sound("a", lambda: True), is_sound("b", lambda: False)) == (True, False)
    new_process()
    assert (is_sound("a", pytest.fail), is_sound("b", pytest.fail)) == (True, False)
    new_process()
    for path in (tmp_path / "checks").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert (is_sound("a", lambda: False), is_sound("b", lambda: True)) == (False, True)


def test_only_a_kernel_by_hand_may_fail_to_build(new_process):
    with pytest.raises(ZeroDivisionError):
        is_sound("a", lambda: 1 / 0)
    assert not is_sound("a", lambda: 1 / 0, by_hand=True)
    new_process()
    assert is_sound("a", lambda: True, by_hand=True)


def test_a_capture_takes_the_plain_schedule_and_stores_nothing(monkeypatch, new_process):
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert not is_sound("a", pytest.fail)
    assert is_sound("a", lambda: True)


def halves(*shapes):
    torch.manual_seed(0)
    return [mixed(*shape, dtype=torch.bfloat16) / 8 for shape in shapes]


def decode():
    q, k, mask = halves((2, 8, 1, 128), (2, 2, 900, 128), (2, 1, 1, 900))
    return ops.attention(q, k, k, mask, None, False, None)


def prefill():
    (q,) = halves((4, 8, 1024, 128))
    return ops.attention(q, q, q, None, None, True, None)


def paged(dim):
    (q, pages), numbers = halves((3, 8, dim), (8, 16, 2, dim)), torch.arange(8, device="cuda")
    return ops.paged_attention(q, pages, pages, numbers.expand(3, -1), numbers[:4], numbers[:3] + 99, NO_WINDOW, None)


def experts():
    a, b = halves((40, 512), (4, 256, 512))
    return ops.grouped_matmul(a, b.mT, torch.tensor([3, 9, 9, 40], dtype=torch.int32, device="cuda"), False)


def gradients(summary=None):
    q, rows = halves((4, 8, 1024, 128))[0], torch.full((4, 8, 1024), 99.0, device="cuda")
    return ops.attention_backward(q, q, q, None, summary, summary is None, None, None, 0, q, rows, rows, False)


def packed_gradients():
    first = torch.arange(1024, device="cuda") // 300 * 300
    return gradients(torch.stack([first, (first + 300).clamp(max=1024), first * 0 + 1, first], 1).int()[None, None])


def anchors():
    torch.manual_seed(0)
    a, b = mixed(4, 64, 64).triu(), mixed(4, 64, 128)
    return ops.anchored_matmul(a, b, None, a.dtype, False)


def images(channels):
    x, weight = halves((64, 1, 32, 32, channels), (64, 1, 3, 3, channels))
    return ops.convolution(x, weight, None, [1, 30, 30], [1] * 3, [0] * 3, [1] * 3, [1] * 3, False)


def linear():
    a, b, bias = halves((3, 1024), (512, 1024), (512,))
    return ops.matmul(a, b.T, bias, a.dtype, False)


CALLS = {"decode": decode, "prefill": prefill, "paged by hand": lambda: paged(128), "paged": lambda: paged(256)}
CALLS |= {"experts": experts, "images": lambda: images(24), "boxes": lambda: images(64)}
CALLS |= {"linear": linear, "gradients": gradients, "packed gradients": packed_gradients, "anchors": anchors}


@pytest.mark.gpu
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_schedule_that_passes_is_taken_and_one_that_fails_is_not(monkeypatch, new_process, tmp_path, call):
    def kernels():
        return {step.kernel.hash for each in LAUNCHERS for plan in each.known.values() for step in plan.launches}

    got, fast = call(), kernels()
    stored = [*(tmp_path / "checks").iterdir()]
    assert stored and all(path.read_bytes() == b"same" for path in stored)
    new_process()
    monkeypatch.setattr(first_use, "_checked", lambda case, *_: reference_tile(2) in case)
    assert_same_bits(call(), got)
    assert kernels() == fast
    new_process()
    for path in stored:
        path.write_bytes(b"other")
    assert_same_bits(call(), got)
    assert kernels() != fast


@pytest.mark.gpu
@pytest.mark.parametrize("call", [decode, CALLS["paged"]], ids=["dense", "paged"])
def test_a_check_of_attention_sees_another_order(monkeypatch, new_process, call):
    def spoiled(stock):
        def plan(*given, **named):
            launches = stock(*given, **named)
            first, options = launches[0], launches[0].options
            return (
                [first._replace(options=options | {"KEYS": 16}), *launches[1:]] if options["ROWS"] == 16 else launches
            )

        return plan

    for module in (attention, paged_gpu):
        monkeypatch.setattr(module, "plan", spoiled(module.plan))
    call()
    assert [*first_use._verdicts.values()] == [False]


@pytest.mark.gpu
def test_a_check_of_a_product_sees_another_order(monkeypatch, new_process):
    def plan(out, a, b, routes, route, precision, tile, stock=routed_gpu.plan):
        a, b = (a.roll(8, -1), b.roll(8, -2)) if tile.rows == 16 else (a, b)
        return stock(out, a, b, routes, route, precision, tile)

    monkeypatch.setattr(routed_gpu, "plan", plan)
    experts()
    assert [*first_use._verdicts.values()] == [False]
