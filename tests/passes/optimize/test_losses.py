"""The gradient of a loss passes over the logits once, with the same bits."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same_bits, compiled, dtypes, mixed, slow

from bi_compile import set_batch_invariant_mode
from bi_compile.kernels.reduce.op import exact_sum
from bi_compile.passes import pipeline
from bi_compile.passes.nodes import calls, value


@pytest.fixture
def summed(monkeypatch):
    """The number of terms in each sum that our passes leave."""

    def note(graph):
        counts.extend(int(value(node.args[0]).numel() // value(node).numel()) for node in calls(graph, exact_sum))

    counts = []
    monkeypatch.setattr(pipeline, "JOINT_OPTIMIZATIONS", [*pipeline.JOINT_OPTIMIZATIONS, note])
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield counts


def loss(logits, labels):
    return F.cross_entropy(logits.float().view(-1, logits.shape[-1]), labels, reduction="none")


@dtypes(torch.bfloat16, slow(torch.float32))
@pytest.mark.parametrize("dynamic", [True, slow(False)])
def test_cross_entropy_sums_its_classes_once_and_saves_no_softmax(summed, dtype, dynamic):
    def gradient(loss):
        saved.clear()
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            return torch.autograd.grad(loss(logits, labels), logits, scales)

    saved, logits = [], mixed(2, 3, 50, dtype=dtype).requires_grad_()
    labels = torch.tensor([0, 49, -100, 7, 7, 3], device=DEVICE)
    scales = torch.tensor([1, -0.3, 5, 1e-40, -0.0, torch.inf], device=DEVICE)
    got = gradient(compiled(loss, dynamic=dynamic))
    assert sorted(summed) == [1, 50]
    assert [x.data_ptr() for x in saved if x.numel() == logits.numel()] == [logits.data_ptr()]
    with set_batch_invariant_mode():
        assert_same_bits(got, gradient(loss))


def test_an_index_without_a_place_adds_nothing(summed):
    def total(index, terms):
        return torch.where(index == torch.arange(9, device=DEVICE), terms, 0).sum(1) + terms.sum()

    index, terms = torch.tensor([[-1], [0], [8], [9]], device=DEVICE), mixed(4, 1).requires_grad_()
    with torch.enable_grad():
        got = compiled(total)(index, terms)
    assert sorted(summed) == [1, 4, 4, 9]  # the last is the gradient's
    with set_batch_invariant_mode():
        assert_same_bits(got.detach(), total(index, terms))
