"""Switching the mode, what it reaches, and what it refuses."""

import asyncio
import concurrent.futures
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same_bits, changed, compiled, mixed, python
from tiny_models import said
from torch._dynamo.utils import counters

import bi_compile
from bi_compile import UncoveredOpError, is_batch_invariant_mode_enabled
from bi_compile import set_batch_invariant_mode as mode
from bi_compile.errors import forget_warnings


@pytest.fixture(autouse=True)
def unwarned():
    forget_warnings()


@pytest.fixture
def everywhere():
    bi_compile.enable_batch_invariant_mode()
    yield
    bi_compile.disable_batch_invariant_mode()


def layer(x, w):
    return F.linear(x, w, w[:, 0]).tanh().sum(-1) / 7 + torch.linspace(0, 1.3, len(x), device=x.device) * 0.1


@pytest.fixture
def example():
    """A call, with its result in the mode and outside."""
    x, w = mixed(64, 700), mixed(300, 700) / 20
    with mode():
        ours = layer(x, w)
    stock = layer(x, w)
    assert changed(ours, stock) > 0
    return lambda: layer(x, w), ours, stock


def test_it_nests_and_ends_with_an_exception(example):
    call, ours, stock = example
    with pytest.raises(ZeroDivisionError), mode():
        with mode(False):
            assert not is_batch_invariant_mode_enabled()
            assert_same_bits(call(), stock)
        assert is_batch_invariant_mode_enabled()
        assert_same_bits(call(), ours)
        _ = 1 / 0
    assert not is_batch_invariant_mode_enabled()
    assert_same_bits(call(), stock)


def test_enabling_reaches_a_thread_that_was_running_until_it_is_disabled(example):
    call, ours, stock = example

    def opting_out():
        with mode(False):
            return call()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        assert_same_bits(thread.submit(call).result(), stock)
        bi_compile.enable_batch_invariant_mode()
        try:
            for run in (call, torch.inference_mode(call), mode()(call)):
                assert_same_bits([run(), thread.submit(run).result()], [ours, ours])
            assert_same_bits([opting_out(), thread.submit(opting_out).result()], [stock, stock])
            with pytest.raises(UncoveredOpError):
                thread.submit(torch.linalg.eigvalsh, mixed(3, 3)).result()
        finally:
            thread.submit(bi_compile.disable_batch_invariant_mode).result()
        assert_same_bits([call(), thread.submit(call).result()], [stock, stock])
    assert not is_batch_invariant_mode_enabled()
    bi_compile.disable_batch_invariant_mode()


@torch.enable_grad()
def test_enabling_reaches_the_backward_pass(everywhere):
    x, w = mixed(64, 700), mixed(300, 700).div(20).requires_grad_()
    gradients = []
    for context in (torch.enable_grad(), mode(), mode(False)):
        with context:
            gradients += torch.autograd.grad(layer(x, w).sum(), w)
    assert_same_bits(gradients[0], gradients[1])
    assert changed(gradients[0], gradients[2]) > 0


def test_an_uncovered_operator_is_refused_with_its_line_or_warned_of_once():
    x = mixed(4, 4)
    with mode(), pytest.raises(UncoveredOpError, match=r"aten._linalg_eigh has no .*\n.*test_mode.py:\d+.*eigvalsh"):
        torch.linalg.eigvalsh(x)
    with said("eigh") as messages, mode(uncovered="warn"):
        results = [torch.linalg.eigvalsh(x) for _ in range(2)]
    assert len(messages) == 1
    assert_same_bits(results[0], torch.linalg.eigvalsh(x))
    with pytest.raises(ValueError, match="'error', 'warn'"), mode(uncovered="ignore"):
        pass


@pytest.mark.parametrize("devices", [None, ("cpu", "cuda")])
def test_an_operator_that_is_defined_later_is_refused_until_it_is_declared(devices, monkeypatch):
    monkeypatch.setattr("bi_compile.declarations.declared", set())
    with mode():

        @torch.library.custom_op(f"later::total_{devices is None}", mutates_args=(), device_types=devices)
        def total(x: torch.Tensor) -> torch.Tensor:
            return x.sum(-1)

        with pytest.raises(UncoveredOpError, match=r"later\.total"):
            total(x := mixed(9, 999))
        got = bi_compile.declare_invariant(total)(x)
    assert_same_bits(got, x.sum(-1))  # as in a graph, its body is the user's


def test_a_sparse_product_is_refused():
    x = mixed(4, 4)
    sparse = x.to_sparse()
    for product in (torch.mm, torch.matmul):
        with mode(), pytest.raises(UncoveredOpError, match="sparse"):
            product(sparse, x)


def test_random_operators_keep_their_draws_and_warn_once():
    def draws():
        torch.manual_seed(1)
        return torch.randn(50, device=DEVICE), torch.empty(50, device=DEVICE).uniform_()

    with said("random") as messages, mode():
        got = draws()
    assert len(messages) == 1
    assert_same_bits(got, draws())


def in_a_thread_while_enabled(fn):
    bi_compile.enable_batch_invariant_mode()
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(fn).result()
    finally:
        bi_compile.disable_batch_invariant_mode()


def test_enabling_gives_the_bits_of_the_context_manager_and_leaves_an_exempt_block_stock():
    x, ids = mixed(3, 5, 40).requires_grad_(), torch.tensor([1, 2, 1], device=DEVICE)

    @torch.enable_grad()
    def calls():
        results = [x % 2, 2**x, x.half() % 0.3, x.copysign(-1), F.embedding(ids, x[0]), F.softshrink(x), x.prod(0)]
        results += [torch.addcmul(x, x, x, value=3.14)]
        return results, [torch.autograd.grad(each, x, each) for each in results], ids % 2, ids % 0.7

    assert_same_bits(in_a_thread_while_enabled(calls), mode()(calls)())
    assert_same_bits(in_a_thread_while_enabled(mode(False)(calls)), calls())
    assert_same_bits(in_a_thread_while_enabled(mode()(calls)), mode()(calls)())


def test_a_number_that_pytorch_wraps_on_the_device_keeps_its_value():
    ids = torch.tensor([1, 2, 4], device=DEVICE)

    def calls():
        results = [3**ids, torch.isin(2, ids), torch.isin(2.5, ids), torch.pow(3, ids, out=ids.new_empty(0))]
        return results + [
            (torch.searchsorted(x, number, right=True), torch.bucketize(number, x), torch.isin(number, x))
            for x in (ids, ids.half(), ids.double())
            for number in (2, 1.5, 2.0001)
        ]

    assert_same_bits(mode()(calls)(), calls())
    assert_same_bits(in_a_thread_while_enabled(calls), calls())
    assert_same_bits(in_a_thread_while_enabled(mode(False)(calls)), calls())


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_enabling_warns_of_batch_statistics(grad_mode):
    norm, x = torch.nn.BatchNorm1d(4, device=DEVICE), mixed(9, 4)
    with said() as messages:
        in_a_thread_while_enabled(grad_mode()(lambda: norm(x)))
    assert [each for each in messages if "BatchNorm" in each]


def test_the_blocks_of_two_tasks_may_end_in_any_order(example):
    call, ours, stock = example

    async def task(turns):
        with mode():
            for _ in range(turns):
                await asyncio.sleep(0)
            return call()

    async def both():
        return await asyncio.gather(task(1), task(3))

    assert_same_bits([*asyncio.run(both()), call()], [ours, ours, stock])


@torch.enable_grad()
def test_torch_func_gives_each_sample_its_own_gradient_and_refuses_attentions():
    def loss(w, x):
        return F.linear(x, w).log_softmax(-1).square().sum()

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x).sum()

    x, w = mixed(3, 2, 9, 16), mixed(5, 16).requires_grad_()
    with mode():
        want = torch.stack([torch.autograd.grad(loss(w, each), w)[0] for each in x])
        assert_same_bits(torch.vmap(torch.func.grad(loss), (None, 0))(w, x), want)
        assert_same_bits(torch.vmap(attend)(x), torch.stack([attend(each) for each in x]))
        for transform in (torch.func.grad, torch.vmap):
            with pytest.raises(bi_compile.UncoveredOpError, match=r"under torch\.func"):
                transform(attend)(x * w[0])


@pytest.mark.parametrize("fullgraph", [None, True])
def test_a_branch_of_cond_is_covered(fullgraph, without_inductor):
    x, w = mixed(64, 700), mixed(300, 700)

    def branching(x):
        return torch.cond(x[0, 0] < 1e9, lambda x: F.linear(x, w), lambda x: F.linear(-x, w), [x])

    with said(), mode():
        assert_same_bits((compiled(branching) if fullgraph else branching)(x), F.linear(x, w))


def test_attention_lies_in_memory_as_its_query_does():
    x = mixed(2, 4, 9, 16)
    with mode():
        for q in (x, x.transpose(1, 2)):
            out = F.scaled_dot_product_attention(q, q, q)
            assert out.stride() == q.stride()
            with torch.enable_grad():
                assert out.add_(q.clone().requires_grad_()).requires_grad


def test_a_conjugate_is_exact():
    z = torch.view_as_complex(mixed(5, 2))
    with mode():
        assert torch.equal(z.conj_physical(), z.conj())


def test_tensors_without_data_pass():
    with mode():
        x = torch.empty(3, 5, device="meta")
        assert F.layer_norm(F.linear(x, x).exp(), [3]).sum(0).shape == (3,)
        assert torch.ops.prims.clone(x.half().copy_(x)).dtype == mixed(3).to("meta", torch.half).dtype


def test_the_code_between_our_graphs_has_the_bits_of_one_graph(example):
    def broken(x, w):
        hidden = F.linear(x, w)
        with warnings.catch_warnings():  # Dynamo gives the function up here
            hidden = hidden.softmax(-1)
        return hidden.exp().sum(-1)

    x, w = mixed(9, 700), mixed(300, 700) / 20
    graphs = counters["stats"]["unique_graphs"]
    with said() as messages, mode():
        want = broken(x, w)
        assert counters["stats"]["unique_graphs"] == graphs
        assert_same_bits(
            compiled(lambda x, w: broken(x.tanh().atanh() * 0 + x, w), fullgraph=False)(x / 9, w), broken(x / 9, w)
        )
    assert messages == []
    assert counters["stats"]["unique_graphs"] > graphs
    assert changed(want, broken(x, w)) > 0


@pytest.mark.parametrize("was_compiled", [False, True])
def test_another_backend_is_warned_of(was_compiled):
    run, x = torch.compile(lambda x: x.sum(-1), backend="aot_eager"), mixed(3, 40)
    with said() as messages:
        if was_compiled:
            run(x)
        assert messages == []
        with mode():
            run(x)
    assert len(messages) == 1
    assert "another backend" in messages[0]


def test_an_encoder_keeps_its_padded_tensors():
    layer = torch.nn.TransformerEncoderLayer(32, 4, 48, 0.0, batch_first=True)
    encoder, x = torch.nn.TransformerEncoder(layer, 2).to(DEVICE).eval(), mixed(3, 9, 32)
    padding = torch.arange(9, device=DEVICE) >= torch.tensor([[9], [4], [7]], device=DEVICE)
    with mode():
        assert_same_bits(encoder(x, src_key_padding_mask=padding)[1:2, :4], encoder(x[1:2, :4]))


@pytest.mark.slow
def test_a_process_may_end_in_the_mode_and_never_compiles(tmp_path):
    program = """
import torch, torch._inductor.metrics, bi_compile
bi_compile.enable_batch_invariant_mode()
bi_compile.set_batch_invariant_mode().__enter__()
print(torch.nn.functional.gelu(torch.ones(3, 3)).softmax(-1).sum().item())
print(torch._inductor.metrics.generated_kernel_count)
"""
    assert python(program, tmp_path) == ["3.0", "0"]


@pytest.mark.gpu
def test_a_triton_kernel_of_the_users_is_refused_until_it_is_declared(monkeypatch):
    import triton
    import triton.language as tl

    @triton.jit
    def fill(x):
        tl.store(x, 1.0)

    monkeypatch.setattr("bi_compile.declarations.declared", set())
    x = torch.zeros(1, device="cuda")
    with mode():
        with pytest.raises(UncoveredOpError, match="Triton kernel fill"):
            fill[(1,)](x)
        with pytest.raises(UncoveredOpError, match="Triton kernel fill"):
            fill.warmup(x, grid=(1,))[(1, 1, 1)](x)
        bi_compile.declare_invariant(fill)[(1,)](x)
    assert x.item() == 1
    assert not triton.knobs.runtime.launch_enter_hook.calls  # which would slow down every compiled graph
