"""A graph's calls of our kernels are repeated from their records."""

import torch
import torch.nn.functional as F
from support import DEVICE, assert_same_bits, compiled, mixed

from bi_compile import set_batch_invariant_mode
from bi_compile.kernels.runtime import binding


def layer(x, mask, *weights):
    q, k, v = (F.linear(x, each).view(3, 20, 2, 32).transpose(1, 2) for each in weights)
    return F.scaled_dot_product_attention(q, k, v, mask), x @ weights[0]


def test_other_values_at_other_addresses(monkeypatch):
    def operands():
        return mixed(3, 20, 64), torch.rand(3, 1, 20, 20, device=DEVICE) > 0.3, *(mixed(64, 64) for _ in "qkv")

    calls, graph, steps, launch = [operands() for _ in range(5)], compiled(layer), [], binding.launch
    with set_batch_invariant_mode():
        want = [layer(*each) for each in calls]
    got = [graph(*each) for each in calls[:4]]
    monkeypatch.setattr(binding, "launch", lambda *arguments: steps.append(1) or launch(*arguments))
    assert_same_bits([*got, graph(*calls[4])], want)
    assert len(steps) == (DEVICE == "cuda")  # the mask's summary


def test_meta_tensors_after_a_record():
    x, weight, graph = mixed(4, 8), mixed(6, 8), compiled(lambda x, weight: F.linear(x, weight))
    with set_batch_invariant_mode():
        for run in (F.linear, graph):
            for _ in range(4):
                run(x, weight)
            assert run(x.to("meta"), weight.to("meta")).shape == (4, 6)
