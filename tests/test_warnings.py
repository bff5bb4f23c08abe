"""Each model is told once of what it runs without the guarantee."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
from support import DEVICE, changed, compiled, mixed, slow
from tiny_models import TEXT, build, llama, padded, prompt, run_uncompiled, said, wrap
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func

from bi_compile import InvarianceWarning, backend, explain
from bi_compile.diagnostics.remarks import Remarks
from bi_compile.passes.audit.findings import audit


@pytest.fixture
def audited(monkeypatch):
    """Forward and backward graphs are audited as they are traced, and run node by node."""

    def compile_graph(module, inputs, settings, engine, declared, report, portable):
        def compile_one(graph, _):
            report([finding for finding in audit(graph, declared) if finding.random or "fft" in finding.operator])
            return make_boxed_func(graph.forward)

        return aot_autograd(fw_compiler=compile_one)(module, inputs)

    monkeypatch.setattr(backend, "compile_graph", compile_graph)
    counters.clear()


def dropping():
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout()).to(DEVICE)


def through_a_function(model, step=lambda model, x: model(x)):
    return lambda x: compiled(step, dynamic=True)(model, x)


ROADS = {"wrap": wrap, "compile": lambda model: compiled(model, dynamic=True), "function": through_a_function}


@pytest.mark.parametrize("road", ROADS.values(), ids=ROADS)
def test_each_model_is_told_once_although_they_share_their_graphs(audited, road):
    for _ in range(2):
        run = road(dropping())
        with said("random operator") as messages:
            for rows in (4, 1, 4):
                run(mixed(rows, 8))
        assert len(messages) == 1
    assert counters["stats"]["unique_graphs"] == (1 if road is wrap else 2)


def test_pythons_own_record_does_not_swallow_the_same_words(audited):
    wrap(dropping())(mixed(4, 8))
    with said("random operator") as messages:
        for _ in range(3):
            wrap(dropping())(mixed(4, 8))
    assert len(messages) == 3


def test_a_copy_is_another_model_but_a_layer_or_a_second_wrap_is_not(audited):
    model, x = wrap(dropping()), mixed(4, 8)
    with said("random operator") as messages:
        model(x), model[1](x), wrap(model, dynamic=False)(x)
        assert len(messages) == 1
        other = copy.deepcopy(model)
        other(x), other[1](x)
    assert len(messages) == 2


def test_models_without_parameters_and_functions_are_told_apart(audited):
    runs = [compiled(nn.Dropout()), compiled(nn.Dropout()), *(compiled(lambda x: torch.rand_like(x)) for _ in range(2))]
    with said("random operator") as messages:
        for run in runs * 2:
            run(mixed(4))
    assert len(messages) == 4


def test_a_break_is_named_once_for_each_model(only_dynamo):
    class Broken(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            torch._dynamo.graph_break()
            return self[1](x)

    def step(model, x):
        return model(x) + 1

    run = compiled(step, fullgraph=False)
    for road in (lambda model: compiled(model, fullgraph=False), lambda model: lambda x: run(model, x)) * 2:
        model = Broken(nn.Linear(8, 8), nn.Linear(8, 8)).to(DEVICE)
        with said("graph breaks") as messages:
            road(model)(mixed(2, 8)), road(model)(mixed(2, 8))
        assert len(messages) == 1


def test_an_error_filter_raises_each_time_and_only_while_it_is_set(audited):
    model, x = wrap(dropping()), mixed(4, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("error", InvarianceWarning)
        for _ in range(2):
            with pytest.raises(InvarianceWarning, match="random operator"):
                model(x)
    with said("random operator") as messages:
        model(x)
    assert len(messages) == 1


class SpectralGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return torch.fft.fft(gradient).real


class Spectral(nn.Linear):
    def forward(self, x):
        return SpectralGradient.apply(x * self.bias).sum()


@pytest.mark.parametrize("stand_in", ["audited", slow(None)])
def test_a_backward_graph_tells_each_model_too(request, stand_in):
    if stand_in:
        request.getfixturevalue(stand_in)
    models = [wrap(Spectral(8, 8, device=DEVICE), dynamic=False, options={"uncovered": "warn"}) for _ in range(3)]
    with torch.enable_grad(), said("fft") as messages:
        sum(model(mixed(4, 8)) for model in models[:2]).backward()
        assert len(messages) == 2
        for model in models:
            model(mixed(4, 8)).backward()
    assert len(messages) == 3


@pytest.mark.parametrize("road", ROADS.values(), ids=ROADS)
def test_a_warning_does_not_keep_its_model(audited, road):
    model = dropping()
    with torch.enable_grad(), said("random operator") as messages:
        road(model)(mixed(4, 8))
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert messages and weight() is None


def test_a_clean_graph_is_not_looked_at_for_remarks():
    assert Remarks([mixed(2)]).attached_to(torch.neg) is torch.neg


def test_generate_warns_each_model(monkeypatch):
    run_uncompiled(monkeypatch)
    inputs = padded([prompt(2), prompt(4)]) | {"max_new_tokens": 1, "do_sample": True, "forced_bos_token_id": 2}
    with said("without a seed|counts the padding") as messages:
        for model in [wrap(llama()), wrap(llama())] * 2:
            model.generate(**inputs)
    assert len(messages) == 4


SMALL = TEXT | {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
MAMBA = {"vocab_size": 500, "hidden_size": 32, "num_hidden_layers": 1, "state_size": 8}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
SCANS = {
    "minimax": SMALL | HYBRID | {"num_local_experts": 2, "block_size": 8},
    "xlstm": {"vocab_size": 500, "hidden_size": 128, "num_hidden_layers": 1, "num_heads": 2, "chunk_size": 8},
}


class Mixer(nn.Module):
    def forward(self, input_ids, attention_mask):
        decay_chunk = (input_ids * attention_mask).unflatten(1, (-1, 2)).cumsum(2)
        return decay_chunk.flatten(1)


@pytest.mark.parametrize("compile", [True, False])
def test_a_chunked_scan_is_named_when_it_meets_left_padding(only_dynamo, compile):
    class Outer(nn.Sequential):
        def forward(self, ids, kept):
            return self[0](ids, kept)

    model, prompts = wrap(Outer(Mixer()), compile=compile), [prompt(3), prompt(6)]
    with said("chunked scan") as messages:
        model(*padded(prompts, "right").values())
        assert not messages
        for each in (model, model, copy.deepcopy(model)):
            each(*padded(prompts).values())
    assert len(messages) == 2 and "test_warnings.py" in messages[0]


@pytest.mark.parametrize("kind", [*SCANS, "mamba", "llama"])
def test_a_chunked_scan_is_named_without_a_graph_too(kind):
    model = wrap(build(kind, **SCANS.get(kind, MAMBA if kind == "mamba" else SMALL)), compile=False)
    with said("chunked scan") as messages:
        model(**padded([prompt(7), prompt(10)], "right"), use_cache=False)
        assert not messages
        model(**padded([prompt(7), prompt(10)]), use_cache=False)
    assert len(messages) == (kind in SCANS)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SCANS)
@pytest.mark.parametrize("road", [lambda model: wrap(model, dynamic=False), compiled], ids=["wrap", "compile"])
def test_every_kind_of_chunked_scan_is_named(only_dynamo, kind, road):
    model, prompts = road(build(kind, **SCANS[kind])), [prompt(7), prompt(10)]
    with said("chunked scan") as messages:
        model(**padded(prompts, "right"), use_cache=False)
        assert len(messages) == (kind == "xlstm")  # which does not read its mask
        model(**padded(prompts), use_cache=False)
    assert len(messages) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind, is_chunked", [("minimax", True), ("mamba", False)])
def test_the_scan_that_is_named_is_the_one_that_left_padding_changes(without_inductor, kind, is_chunked):
    model, prompts = wrap(build(kind, **SCANS.get(kind, MAMBA)), dynamic=False), [prompt(7), prompt(10)]
    with said("chunked scan") as messages:
        alone, together = (model(**padded(each), use_cache=False).logits[0, -7:] for each in (prompts[:1], prompts))
    assert bool(messages) == bool(changed(alone, together)) == is_chunked
    remarks = explain(model, (), padded(prompts) | {"use_cache": False}).warnings
    assert any("chunked scan" in each.reason for each in remarks) == is_chunked
