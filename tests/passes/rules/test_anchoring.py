"""Products ignore left padding, whatever makes their factors. Linear layers, convolutions and experts stay plain."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same_bits, changed, compiled, dtypes, mixed, rewritten, slow
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from bi_compile.kernels.matmul.anchored_op import anchored_matmul
from bi_compile.kernels.matmul.op import matmul
from bi_compile.kernels.matmul.routed_op import grouped_matmul
from bi_compile.kernels.matmul.segments import SEGMENT
from bi_compile.passes.inductor import driver
from bi_compile.passes.nodes import all_nodes
from bi_compile.passes.registry import REWRITES
from bi_compile.passes.rules import products

TOKENS, PADS, SIZE = 150, 37, 32
aten = torch.ops.aten


def scores(q, k, mask):
    return q @ k.mT / 8 + mask


def kept(mask, like):
    return (mask == 0).to(like.dtype)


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
    "masked values": lambda q, k, v, m: (q @ k.mT / 8) @ (v * kept(m, v)[:, None]),
    "masked keys": lambda q, k, v, m: (q @ k.mT / 64).exp() @ (k * kept(m, k)[:, None]),
    "a state": lambda q, k, v, m: q @ (v.mT @ (k * kept(m, k)[:, None])),
    "a vector": lambda q, k, v, m: torch.mv(v[0].T, k[0, :, 0] * kept(m, k)).expand_as(q),
    "a dot": lambda q, k, v, m: torch.dot(v[0, :, 0], k[0, :, 0] * kept(m, k)) * q,
}
# These need no Inductor, since eager has one formula for each of their pointwise operators.
EXACT = "relu squared", "linear", "mean pooling", "masked values", "a state", "a vector", "a dot"


@pytest.fixture
def short_segments(monkeypatch):
    """Left padding moves a plain product's bits on a GPU. On a CPU it does so once the segments are short."""
    if DEVICE == "cpu":
        monkeypatch.setitem(SEGMENT, 4, 16)


def operands(dtype=torch.float32, pads=PADS):
    mask = torch.zeros(pads + TOKENS, device=DEVICE, dtype=dtype)
    mask[:pads] = -math.inf
    return *(mixed(2, pads + TOKENS, SIZE, dtype=dtype) for _ in range(3)), mask


@torch.enable_grad()
def trained(fn, q, k, v, mask):
    """The result and the gradients, at the real tokens."""
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out = fn(*leaves, mask)[:, -TOKENS:]
    gradients = torch.autograd.grad(out, leaves, out.detach().flip(-1).clamp(-1, 1), materialize_grads=True)
    return [x[:, -TOKENS:] for x in (out.detach(), *gradients)]


def assert_ignores_padding(run, name, dtype):
    *heads, mask = operands(dtype)
    alone = [x[:, PADS:].clone() for x in heads] + [mask[PADS:].clone()]
    padded, want = trained(run, *heads, mask), trained(run, *alone)
    assert all(each.isfinite().all() for each in want)
    shared = name == "shared values"  # their gradient is a sum over the batch
    assert_same_bits(padded[: 4 - shared], want[: 4 - shared])
    assert_same_bits(run(*heads, mask)[:, PADS:], want[0], "inference")


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_is_right(name):
    inputs = operands(torch.float64)
    torch.testing.assert_close(trained(rewritten(SPELLINGS[name]), *inputs), trained(SPELLINGS[name], *inputs))


@pytest.mark.skipif(DEVICE != "cpu", reason="the next test does this on a GPU")
@pytest.mark.parametrize("name", [name if name in EXACT else slow(name) for name in SPELLINGS])
def test_left_padding_moves_no_segment(name, short_segments):
    run = (rewritten if name in EXACT else compiled)(SPELLINGS[name], dynamic=False)
    assert_ignores_padding(run, name, torch.float32)


@pytest.mark.gpu
@dtypes(torch.float16, torch.float32)
@pytest.mark.parametrize("name", SPELLINGS)
def test_left_padding_moves_no_bit(name, dtype):
    assert_ignores_padding(compiled(SPELLINGS[name], dynamic=False), name, dtype)


def test_a_plain_product_does_follow_left_padding(short_segments):
    weights, values = mixed(2, 40, TOKENS), mixed(2, TOKENS, SIZE)
    padded = F.pad(weights, (PADS, 0)), F.pad(values, (0, 0, PADS, 0))
    assert changed(*(matmul(*each, None, torch.float32, False) for each in (padded, (weights, values)))) > 0


@pytest.mark.parametrize("batch", [(), (2,)], ids=["matrices", "batches"])
@pytest.mark.parametrize("held_as", [nn.Parameter, nn.Buffer, torch.Tensor.detach])
def test_it_does_not_matter_where_a_factor_comes_from(short_segments, held_as, batch):
    class Mix(nn.Module):
        def __init__(self, values):
            super().__init__()
            self.values = held_as(values)

        def forward(self, weights):
            return weights @ self.values

    weights, values = mixed(*batch, 9, TOKENS), mixed(*batch, TOKENS, SIZE)
    want = matmul(weights, values, None, torch.float32, False)
    weights, values = F.pad(weights, (PADS, 0)), F.pad(values, (0, 0, PADS, 0), value=3)
    model = Mix(values)
    assert_same_bits(rewritten(model)(weights), want, "held")
    assert_same_bits(rewritten(lambda x, v: x @ v)(weights, values), want, "an input")
    assert_same_bits(rewritten(lambda x, v: x @ (v + 0))(weights, values), want, "computed")
    swapped_in = rewritten(lambda x, v: torch.func.functional_call(model, {"values": v}, x))
    assert_same_bits(swapped_in(weights, values.clone()), want, "functional_call")


def test_a_gathered_expert_has_the_bits_of_the_grouped_product(short_segments):
    def picked(x, experts, ids):
        return (x.relu()[:, None] @ experts[ids])[:, 0], (experts.mT[ids] @ x.relu().view(6, -1, 1))[..., 0]

    x, experts, ids = mixed(6, 160), mixed(2, 160, 24), torch.arange(6, device=DEVICE) // 3
    want = grouped_matmul(x.relu(), experts, ids.new_tensor([3, 6]), False)
    assert_same_bits(compiled(picked)(x, experts, ids), [want, want])
    assert changed(anchored_matmul(x.relu()[:, None], experts[ids], None, x.dtype, False)[:, 0], want) > 0


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x @ x

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def layer(x, w):
    return F.linear(x @ x, w, w[0])


# For square matrices. With each, how many plain and how many anchored products a training step runs.
PROGRAMS = {
    "linear": (lambda x, w: F.linear(F.linear(x[None], w).relu(), w, w[0]), 6, 0),
    "a product with a weight": (lambda x, w: torch.addmm(w[0], x @ w, w), 0, 6),
    "both": (layer, 3, 3),
    "autocast": (lambda x, w: torch.autocast(DEVICE, torch.bfloat16)(layer)(x, w), 3, 3),
    "checkpoint": (lambda x, w: checkpoint(layer, x, w, use_reentrant=False), 3, 4),
    "a function in a checkpoint": (
        lambda x, w: checkpoint(lambda x, w: F.linear(Square.apply(x), w), x, w, use_reentrant=False),
        3,
        2,
    ),
    "convolution": (lambda x, w: F.conv1d(x[None], w[..., None]), 1, 0),
}


def step(fn, **settings):
    x, w = (mixed(8, 8).requires_grad_() for _ in range(2))
    with torch.enable_grad():
        out = fn(x, w)
        torch.autograd.grad(out, (x, w), torch.ones_like(out), **settings)


def products_in_graphs(fn):
    targets = []

    def backend(module, inputs):
        return driver.rewrite_only(module, inputs, lambda each: targets.extend(n.target for n in all_nodes(each)))

    step(torch.compile(fn, backend=backend, fullgraph=True))
    return targets.count(matmul), targets.count(anchored_matmul)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if "checkpoint" not in name])
def test_only_linear_layers_and_convolutions_are_plain(name):
    fn, *counts = PROGRAMS[name]
    assert [*products_in_graphs(fn)] == counts


@pytest.mark.parametrize("name", [name for name in PROGRAMS if "checkpoint" in name])
def test_a_checkpoint_leaves_each_product_its_kind(name):
    """This way of compiling saves what a checkpoint would compute again."""
    fn, plain, anchored = PROGRAMS[name]
    assert products_in_graphs(fn) in [(plain, anchored - 1), (plain, anchored)]


def test_a_linear_layer_in_a_branch_is_plain():
    plain, anchored = products_in_graphs(lambda x, w: torch.cond(x.sum() > 0, F.linear, F.linear, (x, w)))
    assert plain >= 6 and anchored == 0


class Rules(TorchDispatchMode):
    """Runs the rules for products on real tensors, below autograd."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return (REWRITES[func] if func in (aten.mm.default, aten.addmm.default) else func)(*args, **kwargs or {})


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in ("convolution", "autocast")])
def test_the_rules_choose_alike_without_a_graph(name, create_graph, monkeypatch):
    def counted(operator):
        return lambda *args: seen.append(operator) or operator(*args)

    seen, (fn, *counts) = [], PROGRAMS[name]
    monkeypatch.setattr(products, "plain_matmul", counted(matmul))
    monkeypatch.setattr(products, "anchored_matmul", counted(anchored_matmul))
    monkeypatch.setattr(F, "linear", products.linear)
    with Rules():
        step(fn, create_graph=create_graph)
    assert [seen.count(matmul), seen.count(anchored_matmul)] == counts


def test_a_graph_that_is_traced_inside_a_checkpoint_has_the_same_products():
    with torch.enable_grad():
        assert checkpoint(products_in_graphs, layer, use_reentrant=False) == (3, 3)


def test_a_graph_that_is_traced_inside_the_backward_of_a_linear_layer_has_the_same_products():
    counts = []
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        out = products.linear(mixed(8, 8).requires_grad_(), mixed(8, 8))
        out.grad_fn.register_prehook(lambda _: counts.append(products_in_graphs(layer)))
        out.sum().backward()
    assert counts == [(3, 3)]
