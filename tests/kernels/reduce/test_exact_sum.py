import math

import pytest
import torch
from support import DEVICE, assert_same_bits, changed, compiled, dtypes, mixed

from bi_compile.kernels.reduce import op as module

wide = dtypes(torch.float32, torch.float64)


def total(x):
    return module.exact_sum(x, [1], False, "any")[:, 0]


@wide
def test_order_and_zeros_change_nothing(dtype):
    x = mixed(17, 5000, dtype=dtype) / 3
    moved = torch.nn.functional.pad(x, (300, 7))[:, torch.randperm(5307)]
    assert_same_bits(total(moved), total(x))
    assert_same_bits(compiled(lambda x: x.sum(1))(moved), total(x.cpu()).to(DEVICE))
    assert changed(moved.sum(1), x.sum(1)) > 0


@wide
@pytest.mark.parametrize("end", ["smallest_normal", "eps", "max"])
def test_a_sum_is_within_one_rounding_at_any_scale(dtype, end):
    x = torch.rand(3, 1000, dtype=dtype, device=DEVICE) * (getattr(torch.finfo(dtype), end) / 2**10)
    exact = torch.tensor([math.fsum(row) for row in x.tolist()], dtype=torch.float64, device=DEVICE)
    torch.testing.assert_close(total(x).double(), exact, rtol=torch.finfo(dtype).eps, atol=0)


def test_the_ways_to_add_the_integers_agree(monkeypatch):
    x = mixed(5, 3000) + 100
    want = total(x)
    for limit in ("TERMS_IN_FLOAT64", "TERMS_IN_INT64"):
        monkeypatch.setattr(module, limit, 0)
        assert_same_bits(total(x), want, limit)


def test_infinities_nans_and_negative_zeros():
    inf, nan = math.inf, math.nan
    x = torch.tensor([[inf, 1], [-inf, 1], [inf, -inf], [nan, inf], [-0.0, -0.0], [3e38, 3e38]], device=DEVICE)
    assert_same_bits(total(x), torch.tensor([inf, -inf, nan, nan, 0.0, inf], device=DEVICE))


@wide
@pytest.mark.parametrize("limits", [(), ("TERMS_IN_FLOAT64", "TERMS_IN_INT64")], ids=["whole", "limbs"])
def test_inductors_loops_have_the_bits_of_the_operator(monkeypatch, dtype, limits):
    def sums(x):
        weights = x[:2].abs() / x[:2].abs().amax(1, keepdim=True)
        cases = [(x, [1], False, "any"), (x.T, [0], True, "any"), (x[:, :3], [1], True, "any")]
        cases += [(x * x, [1], True, "squares"), (weights, [1], False, "weights"), (x[:, :0], [1], True, "any")]
        return [module.exact_sum(*case) for case in cases]

    x = mixed(7, 300, dtype=dtype)
    x[2:6, :2] = torch.tensor([[math.inf, 1], [-math.inf, 1], [math.inf, -math.inf], [math.nan, math.inf]])
    x[6] = -0.0
    want = sums(x)
    for limit in limits:
        monkeypatch.setattr(module, limit, 0)
    with torch._inductor.config.patch(fx_graph_cache=not limits):
        assert_same_bits(compiled(sums)(x), want)
