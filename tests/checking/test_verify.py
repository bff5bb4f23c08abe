"""`verify` catches planted faults, names their module, and never passes what it did not test."""

import collections
import dataclasses
import functools
import json
import types

import pytest
import torch
from support import DEVICE, compiled, mixed, rewritten
from tiny_models import llama, padded, prompt
from torch import nn
from torch._dynamo.utils import counters

from bi_compile import explain, set_batch_invariant_mode, verify, wrap
from bi_compile.testing import assert_batch_invariant

BATCH_AXES = {"alone", "sub-batches", "permuted"}
PADDING_AXES = {"padding removed", "padding added"}
EXECUTORS = {"eager and compiled"}


def having(status, report):
    return {axis.name for axis in report.axes if axis.status == status}


def right_padded(*lengths):
    mask = torch.arange(max(lengths), device=DEVICE) < torch.tensor(lengths, device=DEVICE)[:, None]
    return mixed(*mask.shape, 6), mask.long()


@pytest.mark.parametrize("size", [1, 2, 11, 63, 129])
def test_one_bit_at_one_batch_size(size):
    def fn(x):
        x[-1, 0] += 2**-23 * (len(x) == size)
        return x

    report = verify(fn, (torch.ones(200, 3, device=DEVICE),))
    assert not report.ok
    assert having("failed", report) == {"alone" if size == 1 else "sub-batches"}
    assert max(axis.largest_difference for axis in report.axes) == 2**-23


@pytest.mark.parametrize("fn", [lambda x: x - x.mean(0), lambda x: x.mean(0), lambda x: (x, x.mean().item())])
def test_a_mean_over_the_batch(fn):
    assert having("failed", verify(fn, (mixed(6, 6),))) >= {"alone", "sub-batches"}


def test_a_dependence_on_the_place_alone():
    report = verify(lambda x: x + (torch.arange(len(x), device=DEVICE) == 4)[:, None], (mixed(5, 5),))
    assert "permuted" in having("failed", report)


@pytest.mark.parametrize("left", [False, True])
def test_a_dependence_on_padding(left):
    def ignoring(x, attention_mask):
        return x * 2, x.masked_fill(attention_mask[..., None] == 0, -99).amax(1), x[:, :, None, 0] * x[:, None, :, 1]

    x, mask = (each.flip(1) if left else each for each in right_padded(6, 2, 4))
    assert having("passed", verify(ignoring, (x, mask))) == {"repeated"} | BATCH_AXES | PADDING_AXES
    report = verify(lambda x, attention_mask: x / x.shape[1], (x,), {"attention_mask": mask})
    assert having("failed", report) == PADDING_AXES


def test_the_sign_of_a_zero_counts_and_that_of_a_nan_does_not():
    def constant(value):
        return verify(lambda x: (x, torch.full_like(x, value if len(x) > 1 else -value)), (mixed(3, 2),)).ok

    assert (constant(0.0), constant(torch.nan)) == (False, True)


def test_padding_is_found_in_any_layout_and_need_not_be_there():
    x, mask = right_padded(5, 2, 4)
    assert having("failed", verify(lambda x, attention_mask: x.mean(2), (x.mT, mask))) >= PADDING_AXES
    assert "padding added" in having("failed", verify(lambda x, attention_mask: x.amax(1), (x, mask * 0 + 1)))
    assert not verify(lambda x, attention_mask: x, (x[:, :3], mask)).ok
    assert not verify(lambda x, attention_mask: x, (x[1:2], mask[1:2])).ok
    assert having("untested", verify(lambda x, attention_mask: x, (x, (mask - 1) * 1e9))) == PADDING_AXES | EXECUTORS


def test_other_arrangements_of_an_invariant_result_pass():
    def fn(x, attention_mask):
        return torch.cat([x, x * 2]), torch.cat([x[:, :1] + 1, x], 1), x.repeat_interleave(3, 0)

    assert_batch_invariant(fn, right_padded(5, 2, 4))
    assert_batch_invariant(lambda x: x * 0 + (x.stride(1) == 1), (mixed(3, 4, 5).mT,))


@pytest.mark.parametrize("box", [collections.deque, set, iter, lambda values: types.SimpleNamespace(score=values[0])])
def test_a_fault_cannot_hide_in_a_container(box):
    assert "alone" in having("failed", verify(lambda x: (x, box([x.mean().item()])), (mixed(3, 2),)))


def test_what_was_not_tested_is_not_passed():
    report = verify(torch.neg, (mixed(2, 3),))
    assert report.ok and having("untested", report) == {"sub-batches"} | PADDING_AXES | EXECUTORS
    assert str(report).count("untested") == 4
    for fn, x, words in (
        (torch.neg, mixed(1, 3), "it takes 2 samples"),
        (lambda x: None, mixed(4, 3), "nothing to compare"),
        (lambda x: x * torch.nan, mixed(4, 3), "only NaN"),
        (lambda x: x.view(4, 3), mixed(4, 3), "a call raised RuntimeError"),
        (lambda x: {"rows": x, "odd": x.new_ones(len(x) + 1)}, mixed(4, 3), r"the result\['odd'\] could not be"),
    ):
        assert "alone" in having("untested", verify(fn, (x,)))
        with pytest.raises(AssertionError, match=f"(?s)was not shown.*{words}"):
            assert_batch_invariant(fn, (x,))


@pytest.mark.parametrize("faulty", range(7))
def test_any_nest_of_results(faulty):
    @dataclasses.dataclass(slots=True)
    class Record:
        columns: torch.Tensor

    class Cache:
        def __init__(self, keys):
            self.layers, self.batch, self.owner = [keys], len(keys), self

    def fn(x):
        a = [x.cpu() + (len(x) == 2 and place == faulty) for place in range(6)]
        texts = [f"{value:.3f}" for value in a[4][:, 0]]
        return {"a": (Record(a[0].T), a[1].numpy()), "b": Cache(a[2]), "c": [a[3].tolist(), texts, a[5].flatten(), 1]}

    report = verify(fn, (mixed(4, 4),))
    assert having("failed", report) == ({"sub-batches"} if faulty < 6 else set())
    assert json.loads(json.dumps(report.to_dict()))["ok"] == (faulty == 6)


def test_batch_dims():
    x, weight = mixed(4, 5), mixed(4, 4)
    report = verify(lambda x, scale: x * scale, (x, mixed(5)))
    assert report.ok and str(report).endswith("Passed whole, not as samples: scale")
    assert verify(lambda w, x: x * w[:, :1], (weight, x), batch_dims=(None, 1)).ok
    assert verify(lambda x, w: x[:, :4] * w[0], (x,), {"w": weight}, batch_dims={"w": None}).ok
    assert verify(lambda x: x - x[0], (x,), batch_dims=-1).ok
    assert verify(lambda texts: [text.upper() for text in texts], (["a", "b", "c"],)).ok
    for args, dims in ((x, 0), ((x,), (0, 0)), ((x,), 2), ((x,), {"w": 0}), ((x, weight), (1, 1)), ((x,), None)):
        with pytest.raises((TypeError, ValueError), match=r"batch_dims|as a tuple"):
            verify(torch.neg, args, batch_dims=dims)


def test_inputs_and_results_that_are_overwritten():
    x, shared = mixed(4, 3), mixed(4, 3)
    before = x.clone()
    assert verify(torch.Tensor.neg_, (x,)).ok and torch.equal(x, before)
    assert not verify(lambda x: shared[: len(x)].fill_(len(x)), (x,)).ok


class Centered(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize("compile", [rewritten, wrap])
def test_the_first_module_to_differ_is_named_in_compiled_code(compile, with_our_pointwise):
    layers = nn.Linear(300, 300), nn.ReLU(inplace=True), nn.Sequential(Centered()), nn.Linear(300, 4)
    model = compile(nn.Sequential(*layers).to(DEVICE))
    with pytest.raises(AssertionError, match=r"(?s)Not batch-invariant.*alone +FAILED.*agree: 2\.0 \(Centered\)"):
        assert_batch_invariant(model, (mixed(5, 300),))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.slow
def test_a_decoder_fails_in_stock_and_passes_wrapped(with_our_pointwise):
    model, inputs = llama(), padded([prompt(3), prompt(40), prompt(17)])
    assert verify(model, (), inputs).culprit.startswith("model.")
    report = verify(wrap(model, compile=True), (), inputs)
    assert having("passed", report) == {"repeated"} | BATCH_AXES | PADDING_AXES | EXECUTORS, report
    assert verify(model.generate, (), inputs | {"max_new_tokens": 2, "do_sample": False}).ok


def test_the_backend_passes_where_eager_fails():
    layer, x = nn.Linear(1000, 30, device=DEVICE), mixed(20, 1000)
    assert verify(layer, (x,)).culprit == "the module itself (Linear)"
    assert having("passed", verify(compiled(layer), (x,))) == {"repeated"} | BATCH_AXES | EXECUTORS


@pytest.mark.parametrize("compile", [compiled, functools.partial(wrap, compile=True)], ids=["compiled", "wrapped"])
def test_a_graph_with_other_bits_than_the_eager_executors_fails(compile, monkeypatch):
    def one_bit_off(module, *_):
        return lambda *inputs: [x.nextafter(x + 1) for x in module(*inputs)]

    monkeypatch.setattr("bi_compile.backend.compile_graph", one_bit_off)
    report = verify(compile(nn.Hardtanh()), (mixed(3, 4),))
    assert not report.ok and having("failed", report) == EXECUTORS
    assert report.axes[-1].changed == 12


@pytest.mark.parametrize("compile", [compiled, functools.partial(wrap, compile=True)], ids=["compiled", "wrapped"])
def test_only_our_own_part_of_a_call_changes_its_executor(compile, with_our_pointwise):
    layer, x = compile(nn.Linear(30, 64, device=DEVICE)), mixed(3, 30)
    with set_batch_invariant_mode():
        ours = layer(x).sum(1)
    assert not torch.equal(layer(x).sum(1), ours)
    assert having("passed", verify(lambda x: layer(x).sum(1), (x,))) >= EXECUTORS


@pytest.mark.parametrize("compile", [False, True])
def test_the_executors_are_never_said_to_agree_where_no_graph_ran(compile, only_dynamo):
    layer, x = wrap(nn.Linear(30, 8, device=DEVICE), compile=compile), mixed(3, 30)
    with torch.compiler.set_stance("force_eager"):
        report = verify(layer, (x,))
        assert_batch_invariant(layer, (x,))
    assert having("passed", report) == {"repeated"} | BATCH_AXES
    assert ("wrap with compile=True" in report.axes[-1].reason) != compile
    assert explain(layer, (x,)).ok and verify(layer, (x,)).axes[-1].applies == compile


def test_verify_compiles_nothing_and_an_uncovered_operator_leaves_the_executors_out(only_dynamo):
    report = verify(wrap(nn.Linear(30, 8, device=DEVICE), compile=False), (mixed(3, 30),))
    assert report.ok and "no compiled graph" in report.axes[-1].reason and not counters["stats"]
    report = verify(compiled(lambda x: torch.fft.rfft(x).real, options={"uncovered": "warn"}), (mixed(3, 2),))
    assert report.ok and "_fft_r2c" in report.axes[-1].reason
