"""Attention that is written by hand ignores left padding, whatever makes its weights."""

import math
import sys

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same_bits, changed, compiled, dtypes, mixed
from torch import nn
from torch._functorch.aot_autograd import make_boxed_func

from bi_compile.kernels.matmul.anchored_op import anchored_matmul, first_nonzero
from bi_compile.kernels.matmul.op import matmul
from bi_compile.passes.inductor import driver
from bi_compile.passes.nodes import value

TOKENS, PADS, SIZE = 150, 37, 32


def scores(q, k, mask):
    return q @ k.mT / 8 + mask


# Each takes [2, tokens, size] three times, and an additive mask [tokens].
SPELLINGS = {
    "softmax": lambda q, k, v, m: scores(q, k, m).softmax(-1) @ v,
    "sigmoid": lambda q, k, v, m: scores(q, k, m).sigmoid() @ v,
    "exp2": lambda q, k, v, m: scores(q, k, m).exp2() @ v,
    "clamped": lambda q, k, v, m: scores(q, k, m).softmax(-1).clamp(max=0.9) @ v,
    "relu squared": lambda q, k, v, m: scores(q, k, m).relu().square() @ v,
    "linear": lambda q, k, v, m: torch.where(m == 0, q @ k.mT, 0) @ v,
    "matrices": lambda q, k, v, m: (scores(q[0], k[0], m).sigmoid() @ v[0])[None],
    "shared values": lambda q, k, v, m: scores(q, k, m).softmax(-1) @ v[0],
    "values first": lambda q, k, v, m: torch.einsum("bsd,bls->bld", v, scores(q, k, m).sigmoid()),
    "with a residual": lambda q, k, v, m: torch.baddbmm(q, scores(q, k, m).sigmoid(), v),
    "with a factor": lambda q, k, v, m: torch.baddbmm(q, scores(q, k, m).sigmoid(), v, alpha=0.5),
    "pooling": lambda q, k, v, m: (v.mT @ (k[..., 0] + m).exp()[..., None]).mT.expand_as(q),
    "mean pooling": lambda q, k, v, m: (v.mT @ (m == 0).expand(2, 1, -1).mT.to(v.dtype)).mT.expand_as(q),
    "gated values": lambda q, k, v, m: scores(q, k, m).relu().square() @ (v * (v + k).sigmoid()),
    "later values": lambda q, k, v, m: scores(q, k, m).softmax(-1) @ (scores(k, q, m).softmax(-1) @ v).exp(),
    "a mask on activations": lambda q, k, v, m: (m == 0).to(v.dtype).expand(2, q.shape[1], -1) @ F.silu(v).softmax(-1),
}


def runner(module):
    return module.forward


@pytest.fixture
def graphs(monkeypatch):
    """The graphs after the joint pass, which treats the CPU as a GPU. They run node by node."""
    seen = []

    def as_it_is(module, *_, **__):
        driver.note_last_pass()
        seen.append(module.graph)
        return make_boxed_func(runner(module))

    for module in ("anchoring", "experts"):
        monkeypatch.setattr(f"bi_compile.passes.numerics.{module}.on_gpu", lambda _: True)
    monkeypatch.setattr(driver, "compile_fx_inner", as_it_is)
    with torch.compiler.config.patch(force_disable_caches=True):
        yield seen


def depths(graphs, operator):
    nodes = [node for graph in graphs for node in graph.find_nodes(op="call_function", target=operator)]
    return [value(node.args[0]).shape[-1] for node in nodes]


def operands(dtype=torch.float32, pads=PADS):
    mask = torch.zeros(pads + TOKENS, device=DEVICE, dtype=dtype)
    mask[:pads] = -math.inf
    return *(mixed(2, pads + TOKENS, SIZE, dtype=dtype) for _ in range(3)), mask


@torch.enable_grad()
def trained(fn, q, k, v, mask):
    """The result and the gradients, at the real tokens."""
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out = fn(*leaves, mask)[:, -TOKENS:]
    gradients = torch.autograd.grad(out, leaves, out.detach().cos(), materialize_grads=True)
    return [x[:, -TOKENS:] for x in (out.detach(), *gradients)]


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_product_over_tokens_is_anchored_and_right(name, graphs):
    inputs = operands(torch.float64)
    got = trained(compiled(SPELLINGS[name]), *inputs)
    torch.testing.assert_close(got, trained(SPELLINGS[name], *inputs))
    over_tokens = PADS + TOKENS, 2 * (PADS + TOKENS)
    assert {*over_tokens} & {*depths(graphs, anchored_matmul)}
    assert not {*over_tokens} & {*depths(graphs, matmul)}


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_factor_that_holds_the_zeros_gives_the_starts(name, graphs, monkeypatch):
    class Spy(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if target is first_nonzero and args[0].shape[-1] == PADS + TOKENS:
                padding.append(args[0][..., :PADS])
            return target(*args, **kwargs)

    padding = []
    monkeypatch.setattr(sys.modules[__name__], "runner", lambda module: Spy(module).run)
    compiled(SPELLINGS[name])(*operands())
    assert padding and not any(each.any() for each in padding)


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.enable_grad])
def test_products_with_weights_are_left_alone(graphs, grad_mode):
    first, second, experts = (nn.Parameter(mixed(*shape)) for shape in [(8, 8), (8, 8), (3, 8, 8)])

    def layers(x, plain, ids):
        hidden = (x @ first).relu() @ (2 * second).T
        hidden = F.linear(F.linear(hidden.relu(), plain).relu(), plain) + x @ plain
        return experts[ids] @ hidden[..., None], torch.einsum("tk,ekn->etn", hidden, experts)

    with grad_mode():
        results = compiled(layers)(mixed(5, 8), mixed(8, 8), torch.tensor([0, 1, 2, 0, 1], device=DEVICE))
        if torch.is_grad_enabled():
            sum(each.sum() for each in results).backward()
    assert len(depths(graphs, matmul)) >= 7
    assert depths(graphs, anchored_matmul) == []


@pytest.mark.parametrize("held_as", [nn.Parameter, torch.Tensor.detach])
def test_a_replica_is_anchored_like_its_model(graphs, held_as):
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.experts, self.codes = (held_as(mixed(*shape)) for shape in [(8, 8), (3, 8, 7), (7, 4)])

        def forward(self, x):
            return torch.einsum("tk,ekn->etn", F.silu(x @ self.w), self.experts).softmax(-1) @ self.codes

    compiled(Layers())(mixed(5, 8))
    assert depths(graphs, anchored_matmul) == [7]


def test_a_weight_that_is_an_argument_is_left_alone(graphs):
    compiled(lambda x, w, bias: torch.addmm(bias, F.silu(x @ w), w))(mixed(5, 8), mixed(8, 8), mixed(8))
    assert depths(graphs, anchored_matmul) == []


def test_a_cache_in_a_buffer_is_no_weight(graphs):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.values = nn.Buffer(mixed(2, 9, 4))

        def forward(self, weights):
            return weights @ self.values

    compiled(Cached())(mixed(2, 3, 9))
    assert depths(graphs, anchored_matmul) == [9]


@pytest.mark.gpu
@dtypes(torch.float16, torch.float32)
@pytest.mark.parametrize("name", SPELLINGS)
def test_left_padding_moves_no_bit(name, dtype):
    fn, (*heads, mask) = SPELLINGS[name], operands(dtype)
    alone = [x[:, PADS:].clone() for x in heads] + [mask[PADS:].clone()]
    run = compiled(fn, dynamic=False)
    padded, want = trained(run, *heads, mask), trained(run, *alone)
    shared = name == "shared values"  # their gradient is a sum over the batch
    assert_same_bits(padded[: 4 - shared], want[: 4 - shared])
    assert_same_bits(run(*heads, mask)[:, PADS:], want[0], "inference")


@pytest.mark.gpu
def test_a_plain_product_does_follow_left_padding():
    weights, values = mixed(2, 40, TOKENS), mixed(2, TOKENS, SIZE)
    padded = F.pad(weights, (PADS, 0)), F.pad(values, (0, 0, PADS, 0))
    assert changed(*(matmul(*each, None, torch.float32, False) for each in (padded, (weights, values)))) > 0
