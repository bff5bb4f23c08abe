"""`wrap` on plain modules."""

import copy
import io
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support import DEVICE, assert_same_bits, changed, compiled, mixed, rewritten
from tiny_models import said, wrap
from torch import nn
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from bi_compile import InvarianceWarning, unwrap


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(1000, 100), nn.Linear(100, 10)).to(DEVICE)


@pytest.fixture
def x():
    return mixed(30, 1000)


def test_every_call_is_ours_until_unwrap(model, x):
    attributes, stock = [set(vars(module)) for module in model.modules()], model(x)
    ours = compiled(copy.deepcopy(model))(x)
    assert changed(stock, ours) > 0
    assert wrap(wrap(model)) is model
    for result in (model(x), model.forward(x), model[1](model[0](x)), compiled(model)(x), torch.compile(model)(x)):
        assert_same_bits(result, ours)
    assert unwrap(unwrap(model)) is model
    assert [set(vars(module)) - {"_is_torch_compile"} for module in model.modules()] == attributes
    assert_same_bits(model(x), stock)


def test_a_hook_counts_from_the_moment_it_is_added(model, x):
    assert wrap(model)(x).any()
    handle = model[1].register_forward_hook(lambda module, inputs, output: output * 0)
    assert not model(x).any()
    handle.remove()
    assert model(x).any()


@pytest.mark.parametrize("product", [
    lambda x, w: x @ w.T,
    lambda x, w: torch.matmul(input=x, other=w.T),
    lambda x, w: torch.linalg.matmul(x, w.T),
    lambda x, w: torch.tensordot(x, w.T, 1),
    torch.inner,
])  # fmt: skip
def test_the_products_in_a_modules_own_encode_are_ours(x, product):
    class Encoder(nn.Linear):
        def encode(self, x):
            return product(x, self.weight).mean(1)

    model = Encoder(1000, 100, device=DEVICE)
    assert changed(model.encode(x[:1]), model.encode(x)[:1]) > 0
    assert_same_bits(wrap(model).encode(x[:1]), model.encode(x)[:1])


def test_a_warm_call_succeeds_while_another_thread_compiles(model, x):
    def slow_backend(module, inputs):
        return make_fx(lambda *args: (tracing.set(), time.sleep(1), module(*args))[-1])(*inputs)

    want, tracing = wrap(model)(x), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(torch.compile(lambda x: x + 1, backend=slow_backend), x)
        assert tracing.wait(60)
        assert_same_bits(model(x), want)
        compiling.result()
    graphs = []
    torch.compile(lambda x: x + 2, backend=lambda module, _: graphs.append(module) or module)(x)
    assert graphs, "Dynamo was left switched off"


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_wrapped_and_has_its_own_weights(model, x, duplicate):
    stock, ours = model(x), wrap(model)(x)
    other = duplicate(model)
    model[0].weight.zero_()
    assert_same_bits(other(x), ours)
    assert_same_bits(other[1](other[0](x)), ours)
    assert_same_bits(unwrap(other)(x), stock)
    assert changed(model(x), ours) > 0


def test_state_and_conversions_keep_working(model, x):
    keys = list(model.state_dict())
    assert list(wrap(model).state_dict()) == keys
    model.load_state_dict({name: value * 2 for name, value in model.state_dict().items()})
    got = model.to(torch.bfloat16)(x.bfloat16())
    assert_same_bits(got, compiled(unwrap(model))(x.bfloat16()))


def test_threads_compile_at_once_and_then_share_their_graphs(model, x):
    def first_row(size):
        with torch.no_grad():
            return model(x[:size].clone())[0]

    wrap(model)
    with ThreadPoolExecutor(3) as pool:
        cold = list(pool.map(first_row, range(1, 7)))
    counters.clear()
    with ThreadPoolExecutor(3) as pool:
        warm = list(pool.map(first_row, range(1, 31)))
    assert_same_bits(cold + warm, [cold[0]] * 36)
    assert counters["stats"]["unique_graphs"] == 0


@pytest.mark.parametrize("switch", [
    lambda: torch.compiler.set_stance("force_eager"),
    lambda: torch.compiler.set_stance("eager_on_recompile"),
    lambda: torch.compiler.set_stance(force_backend="inductor"),
    lambda: torch._dynamo.config.patch(disable=True),
    lambda: mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="1"),
    lambda: FlopCounterMode(display=False),
], ids=["force_eager", "eager_on_recompile", "force_backend", "disable", "environment", "dispatch mode"])  # fmt: skip
def test_with_dynamo_switched_off_the_bits_stay(model, x, switch):
    want = rewritten(copy.deepcopy(model))(x)
    assert changed(model(x), want) > 0
    with switch():
        got = wrap(model)(x)
    assert_same_bits(got, want)


TRACERS = {"make_fx": lambda model, x: make_fx(model)(x)}
if hasattr(torch.jit, "trace"):  # torch 2.16 has dropped it
    TRACERS["jit"] = torch.jit.trace


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_tracer_is_refused(model, x, tracer, compile):
    with pytest.raises(RuntimeError, match=r"Under a tracer|torch.jit.trace"):
        TRACERS[tracer](wrap(model, compile=compile), x)


@pytest.mark.parametrize("compile", [True, False])
@pytest.mark.parametrize("layer, name", [(nn.Dropout(), "dropout"), (nn.BatchNorm1d(1000), "BatchNorm")])
def test_training_mode_is_warned_about(layer, name, x, compile):
    with pytest.warns(InvarianceWarning, match=name):
        wrap(layer.to(DEVICE).train(), compile=compile)(x)


def test_a_norm_that_keeps_samples_apart_is_not_warned_about():
    model = wrap(nn.Sequential(nn.InstanceNorm1d(4), nn.BatchNorm1d(4).eval()).to(DEVICE), compile=False)
    with said() as messages:
        model(mixed(3, 4, 20))
    assert not messages


def test_wrong_arguments_leave_the_model_alone(model):
    for arguments in (
        {"fullgraph": False},
        {"backend": "inductor"},
        {"mode": "fastest"},
        {"dynamc": True},
        {"compile": 1},
    ):
        with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
            wrap(model, **arguments)
    for other in (torch.compile(model), len):
        with pytest.raises(TypeError, match="wrap takes"):
            wrap(other)
    assert "forward" not in vars(model)


def test_layers_with_the_same_arguments_do_not_share_a_graph(only_dynamo):
    layers, x = nn.ModuleList([nn.Tanh(), nn.Sigmoid(), nn.SiLU()]), torch.rand(3, 4)
    want = [layer(x) for layer in layers]
    assert_same_bits([layer(x) for layer in [*wrap(layers)] * 2], want * 2)
