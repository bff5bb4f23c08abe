"""A call that is repeated from its record has the bits of one that takes every step."""

import threading

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same_bits, dtypes, mixed
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from bi_compile import set_batch_invariant_mode as mode
from bi_compile.kernels.runtime import binding, replay


def attend(q, *args, **kwargs):
    """With the query as a model's projection leaves it. For a contiguous one, the result is copied."""
    return F.scaled_dot_product_attention(q.transpose(1, 2).contiguous().transpose(1, 2), *args, **kwargs)


# With whether it is only launches of ours. `x` is [2, 4, 160, 64].
CALLS = {
    "linear": (True, lambda x, y: F.linear(x.view(-1, 256), y.view(-1, 256), y.view(-1)[-160 * 2 :])),
    "linear on a slice": (False, lambda x, y: F.linear(x[:, 1:], y[0, 0])),
    "linear of one tensor": (False, lambda x, y: F.linear(x[0, 0], x[0, 0])),
    "attention": (True, lambda x, y: attend(x, y, y.flip(0), is_causal=True)),
    "masked attention": (True, lambda x, y: attend(x, y, y.flip(0), (x[:, :1, :, :1] > y[:, :1, :, :1].mT))),
    "contiguous queries": (True, lambda x, y: F.scaled_dot_product_attention(x, y, y.flip(0))),
    "fused heads": (True, lambda x, y: attend(*torch.cat([x, y, x], -1).chunk(3, -1))),
    "strided heads": (False, lambda x, y: attend(x.mT, y.mT, y.flip(0).mT)),
    "layer_norm": (True, lambda x, y: F.layer_norm(x, [64], y[0, 0, 0], y[0, 0, 1])),
    "gelu": (True, lambda x, y: F.gelu(x.mT)),
    "softmax": (True, lambda x, y: x.softmax(1)),
    "rows that lie apart": (False, lambda x, y: x.sum([0, 2])),
    "a number in a tensor": (False, lambda x, y: x / y[0, 0, 0, 0].cpu().double()),
}


@pytest.fixture
def steps(monkeypatch):
    found, launch = [], binding.launch
    monkeypatch.setattr(binding, "launch", lambda *arguments: found.append(1) or launch(*arguments))
    return found


@pytest.mark.parametrize("name", CALLS)
@dtypes(torch.bfloat16, torch.float32)
def test_other_values_at_other_addresses(name, dtype, steps):
    (is_recorded, call), operands = CALLS[name], [[mixed(2, 4, 160, 64, dtype=dtype) for _ in "xy"] for _ in range(2)]
    with mode():
        want = [call(*each) for each in operands]
        call(*operands[0])
        steps.clear()
        got = [call(*each) for each in operands]
    assert_same_bits(got, want)
    assert got[0].stride() == want[0].stride()
    assert bool(steps) != is_recorded


def test_a_call_that_no_mode_can_see_leaves_no_false_plan_or_record():
    x, y = mixed(2, 4, 5, 6, 3, 7)
    with mode():
        want = y.flatten(0, 1).sigmoid().view_as(y), y.transpose(1, 2).flatten(0, 1).sum((0,))
        with no_dispatch():
            for _ in range(replay.RECORDED_CALL + 1):
                x.sigmoid(), x.sum((0, 2))
        assert_same_bits((y.sigmoid(), y.sum((0, 2))), want)


def test_a_named_mask_gets_its_gradient_after_the_call_has_been_recorded():
    q, k, v, mask = *(mixed(1, 2, 7, 24) for _ in range(3)), mixed(1, 2, 7, 7)

    def gradient():
        leaf = mask.clone().requires_grad_()
        return torch.autograd.grad(F.scaled_dot_product_attention(q, k, v, attn_mask=leaf).sum(), leaf)

    with mode(), torch.enable_grad():
        want = gradient()
        for _ in range(replay.RECORDED_CALL + 1):
            F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        assert_same_bits(gradient(), want)


def test_operands_that_were_one_tensor_may_be_two():
    q, k, v = (mixed(1, 2, 7, 24) for _ in range(3))
    with mode():
        want = attend(q, k, v)
        for _ in range(replay.RECORDED_CALL):
            attend(q, k, k)
        assert_same_bits(attend(q, k, v), want)


def test_numbers_that_are_equal_have_records_of_their_own():
    x = mixed(37).abs()
    with mode():
        for _ in range(replay.RECORDED_CALL + 1):
            assert (x / 0.0 > 0).all()
            assert (x / -0.0 < 0).all()


def test_the_default_dtype_counts():
    x = mixed(41) > 0
    with mode():
        try:
            for dtype in [torch.float32] * replay.RECORDED_CALL + [torch.float64]:
                torch.set_default_dtype(dtype)
                assert x.exp().dtype == dtype
        finally:
            torch.set_default_dtype(torch.float32)


def test_a_recorded_layer_still_has_gradients():
    layer, x = torch.nn.Linear(19, 23, device=DEVICE), mixed(3, 19)
    with mode():
        want = [layer(x) for _ in range(replay.RECORDED_CALL + 1)][-1]
        with torch.enable_grad():
            got = layer(x)
    assert got.requires_grad
    assert_same_bits(got, want)


def test_threads_share_a_record():
    weight, rows, got = mixed(50, 300), [mixed(9, 300) for _ in range(4)], {}

    def work(place):
        with mode():
            got[place] = [F.linear(rows[place], weight) for _ in range(200)]

    threads = [threading.Thread(target=work, args=(place,)) for place in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        [step(each) for each in threads]
    with mode():
        for place, want in enumerate(F.linear(torch.stack(rows), weight)):
            assert_same_bits(got[place], [want] * 200)


def test_a_record_leaves_the_flags_of_the_process_alone():
    """Two threads that saved and restored them in turn would leave them set."""
    with replay._Watch([]):
        assert not is_in_torch_dispatch_mode()
