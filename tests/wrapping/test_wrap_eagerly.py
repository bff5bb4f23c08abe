"""What `wrap` runs in the eager executor, on plain modules: breaks, hooks, errors, gradients and `compile=False`."""

import copy
import logging
import pickle

import pytest
import torch
from support import DEVICE, assert_same_bits, changed, mixed
from tiny_models import said, wrap
from torch import nn
from torch._dynamo.utils import counters
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch.utils.checkpoint import checkpoint

from bi_compile import UncoveredOpError, is_batch_invariant_mode_enabled, set_batch_invariant_mode, unwrap
from bi_compile.wrapping import forms

either_way = pytest.mark.parametrize("compile", [True, False], ids=["compiling", "eager"])


class Then(nn.Module):
    def __init__(self, after=lambda x: x):
        super().__init__()
        self.layer, self.after = nn.Linear(300, 200, device=DEVICE), after

    def forward(self, x, *rest):
        return self.after(self.layer(x), *rest)


def centred(x):
    return (x - x.mean(-1, keepdim=True)).tanh()


def branching(x):
    if x.isnan().any():
        raise ValueError("the input has a NaN")
    return centred(x)


def in_mode(fn, *args):
    with set_batch_invariant_mode():
        return fn(*args)


@pytest.fixture
def no_dynamo(monkeypatch):
    monkeypatch.setattr(torch._dynamo.convert_frame, "_compile", lambda *_, **__: pytest.fail("Dynamo was called"))


def test_a_break_is_found_once_and_leaves_other_calls_their_graphs(with_our_pointwise, caplog):
    model, x = Then(branching), mixed(9, 300)
    stock, want = model(x), in_mode(model, x)
    assert changed(stock, want) > 0
    with said() as messages, caplog.at_level(logging.INFO, "bi_compile"):
        assert_same_bits(wrap(model)(x), want)
        counters.clear()
        assert_same_bits(model(x[:1]), want[:1])
    assert not messages and not counters and "runs without compiling" in caplog.text
    model.layer(x)
    assert counters["stats"]["unique_graphs"] == 1


def test_the_replicas_of_a_model_that_breaks_are_traced_once(with_our_pointwise):
    model, x = wrap(Then(branching)), mixed(9, 300)
    first, second = (model._replicate_for_data_parallel() for _ in range(2))
    want = first(x)
    counters.clear()
    assert_same_bits(second(x), want)
    assert not counters


def checking_a_size(x):
    if len(x) > 3:
        raise ValueError("too many rows")
    return x


def checking_a_value(x):
    torch._check_value(x.isfinite().all().item(), lambda: "the input is not finite")
    return x


@either_way
@pytest.mark.parametrize("check", [branching, checking_a_size, checking_a_value])
def test_a_models_own_error_arrives_as_itself(with_our_pointwise, check, compile):
    model, good, bad = Then(check), mixed(3, 300), mixed(4, 300) * torch.nan
    with pytest.raises(ValueError) as stock:
        model(bad)
    want = in_mode(model, good)
    wrap(model, compile=compile)
    for _ in range(2):
        with pytest.raises(ValueError) as ours:
            model(bad)
        assert (ours.type, ours.value.args) == (stock.type, stock.value.args)
        assert not is_batch_invariant_mode_enabled()
        assert_same_bits(model(good), want)


@either_way
def test_an_uncovered_operator_after_a_break_is_refused_or_named(compile):
    model, x = Then(lambda x: torch.fft.rfft(branching(x)).real), mixed(3, 300)
    with pytest.raises(UncoveredOpError, match="_fft_r2c"):
        wrap(model, compile=compile)(x)
    with said("_fft_r2c") as messages:
        wrap(model, compile=compile, options={"uncovered": "warn"})(x), model(x)
    assert len(messages) == 1


HOOKS = {
    "before": lambda model: model.register_forward_pre_hook(lambda _, inputs: centred(*inputs)),
    "after": lambda model: model.register_forward_hook(lambda _, inputs, output: centred(output)),
    "layer": lambda model: model.layer.register_forward_hook(lambda _, inputs, output: branching(output)),
    "global": lambda _: nn.modules.module.register_module_forward_hook(lambda _, inputs, output: centred(output)),
}


@either_way
@pytest.mark.parametrize("hook", HOOKS.values(), ids=HOOKS)
def test_a_hook_has_our_bits(with_our_pointwise, hook, compile):
    model, x = wrap(Then(), compile=compile), mixed(9, 300)
    model(x)
    with hook(model):
        got = model(x)
        assert_same_bits(got, in_mode(unwrap(model), x))
        assert changed(got, model(x)) > 0


@either_way
def test_an_uncovered_operator_in_the_models_hook_is_named_and_in_its_forward_refused(with_our_pointwise, compile):
    model, x = wrap(Then(), compile=compile), mixed(3, 300)
    model.register_forward_hook(lambda _, inputs, output: torch.linalg.svdvals(output))
    with said("svd") as messages:
        model(x)
    assert len(messages) == 1
    model.after = lambda x: torch.fft.rfft(branching(x)).real
    with pytest.raises(UncoveredOpError, match="_fft_r2c"):
        model(x)


class Centring(torch.autograd.Function):
    forward = backward = staticmethod(lambda _, x: centred(x))


def with_a_hook(x):
    x.register_hook(centred)
    return x


def gradients(model, x, run=lambda model, x: model(x)):
    """`backward` is called outside the model, as a training loop does."""
    model.zero_grad()
    with torch.enable_grad():
        output = run(model, x := x.clone().requires_grad_())
        output.backward(output.detach())
    return output, x.grad, *(each.grad for each in model.parameters())


ENDINGS = {
    "plain": lambda x: x.softmax(1),
    "function": Centring.apply,
    "hook": with_a_hook,
    "in place": lambda x: (x[:, :50].sigmoid_(), x)[1],
    "checkpoint": lambda x: checkpoint(centred, x, use_reentrant=False),
    "reentrant": lambda x: checkpoint(centred, x, use_reentrant=True),
}


@pytest.mark.parametrize("after", ENDINGS.values(), ids=ENDINGS)
def test_gradients_are_ours_and_nothing_is_compiled(no_dynamo, after):
    model, x = Then(after), mixed(9, 300)
    stock, want = gradients(model, x), in_mode(gradients, model, x)
    assert changed(stock[1], want[1]) > 0
    assert_same_bits(gradients(wrap(model, compile=False), x), want)
    assert not is_batch_invariant_mode_enabled()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_model_repeats_our_bits_and_the_callers_own(no_dynamo, reentrant):
    def run(model, x):
        return model(centred(x)).softmax(1)

    model, x = wrap(Then(centred), compile=False), mixed(9, 300)
    got = gradients(model, x, lambda *call: checkpoint(run, *call, use_reentrant=reentrant))
    assert_same_bits(got, gradients(model, x, run))


def test_eager_gradients_have_the_compiled_bits_and_the_callers_stay_stock(with_our_pointwise):
    def run(model, x):
        return model(x.softmax(1)).log_softmax(1)

    model, x = Then(centred), mixed(9, 300)
    want = gradients(wrap(model), x, run)
    assert_same_bits(gradients(wrap(model, compile=False), x, run), want)
    assert changed(in_mode(gradients, model, x, run)[1], want[1]) > 0


def test_a_result_that_the_model_only_keeps_has_our_gradients(no_dynamo):
    kept = []
    model, x = Then(lambda x: kept.append(x.softmax(1))), mixed(9, 300)

    def run(model, x):
        return model(x) or kept.pop()

    want = in_mode(gradients, model, x, run)
    assert_same_bits(gradients(wrap(model, compile=False), x, run), want)


def test_a_gradient_penalty_is_ours(no_dynamo):
    def penalty(model, x):
        return torch.autograd.grad(model(x), x, torch.ones(9, 200, device=DEVICE), create_graph=True)[0]

    model, x = Then(centred), mixed(9, 300)
    want = in_mode(gradients, model, x, penalty)
    assert changed(gradients(model, x, penalty)[1], want[1]) > 0
    assert_same_bits(gradients(wrap(model, compile=False), x, penalty), want)


def test_a_copy_compiles_as_little_as_its_original(no_dynamo):
    model, x = Then(centred), mixed(9, 300)
    want = in_mode(model, x)
    wrap(model, compile=False)
    for twin in (copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_bits([twin(x), twin.forward(x), in_mode(centred, twin.layer(x))], [want] * 3)


@either_way
@pytest.mark.parametrize("kind, settings", [(nn.LSTM, {"proj_size": 20}), (nn.GRU, {}), (nn.RNN, {})])
def test_a_packed_sequence_has_the_bits_of_each_one_alone(with_our_pointwise, kind, settings, compile):
    layer = kind(70, 50, 2, bidirectional=True, device=DEVICE, **settings)
    sequences = [mixed(length, 70) for length in (2, 5, 1, 5, 3)]

    def packed_and_alone():
        output, states = layer(pack_sequence(sequences, enforce_sorted=False))
        states = torch.cat(states, -1) if kind is nn.LSTM else states
        with torch.compiler.set_stance("force_eager"):
            alone = [layer(each) for each in sequences]
        finals = [torch.cat(state, -1) if kind is nn.LSTM else state for _, state in alone]
        return [*unpack_sequence(output), states], [*(each for each, _ in alone), torch.stack(finals, 1)]

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        stock, alone = packed_and_alone()
    assert changed(stock[-1], alone[-1]) > 0
    wrap(layer, compile=compile)
    ours, alone = packed_and_alone()
    assert_same_bits(ours, alone)
    torch.testing.assert_close(ours, stock)


def test_a_packed_sequence_has_the_input_gradients_of_each_one_alone():
    layer = wrap(nn.LSTM(70, 50, bidirectional=True, device=DEVICE), compile=False)

    def of_the_first(sequences):
        with torch.enable_grad():
            output = layer(pack_sequence(sequences, enforce_sorted=False))[0].data
            return torch.autograd.grad(output, sequences[0], output.detach())

    sequences = [mixed(length, 70).requires_grad_() for length in (3, 5, 1)]
    assert_same_bits(of_the_first(sequences), of_the_first(sequences[:1]))


def test_a_loop_over_a_size_does_not_compile_for_ever(with_our_pointwise, recwarn):
    model, x = Then(lambda x: torch.stack([centred(row) for row in x])), mixed(12, 300)
    want = in_mode(model, x)
    wrap(model)
    counters.clear()
    for rows in range(2, 12):
        assert_same_bits(model(x[:rows].clone()), want[:rows])
    assert counters["stats"]["unique_graphs"] == forms.MOST_SIZES
    assert sum("needs a graph of its own" in str(each.message) for each in recwarn) == 1


def test_an_argument_that_is_new_in_each_call_does_not_compile_for_ever(only_dynamo, monkeypatch):
    monkeypatch.setattr(forms, "MOST_GRAPHS", 3)
    model, x = wrap(Then(lambda x, name: x * len(name))), mixed(3, 300)
    results = [model(x, "a" * length) for length in range(1, 7)]
    assert counters["stats"]["unique_graphs"] == 3
    assert_same_bits(results[-1], in_mode(unwrap(model), x, "a" * 6))


def test_static_shapes_get_all_the_graphs_that_were_asked_for(only_dynamo, monkeypatch):
    monkeypatch.setattr(forms, "MOST_GRAPHS", 3)
    model = wrap(Then(), dynamic=False)
    for rows in range(2, 8):
        model(mixed(rows, 300))
    assert counters["stats"]["unique_graphs"] == 6


@pytest.mark.parametrize("compile", [False, True])
def test_a_forward_may_be_a_generator(compile, without_inductor):
    class Streaming(torch.nn.Linear):
        def forward(self, x):
            yield torch.nn.functional.linear(x, self.weight)

    model, x = Streaming(700, 300, device=DEVICE), mixed(64, 700)
    assert changed(next(model(x))[:1], next(model(x[:1]))) > 0
    wrap(model, compile=compile)
    assert_same_bits(next(model(x))[:1], next(model(x[:1])))
