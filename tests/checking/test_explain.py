"""`explain` reads graphs, and runs and changes nothing."""

import json

import pytest
import torch
from support import DEVICE, compiled, mixed
from tiny_models import llama, padded, prompt, wrap
from torch import nn

from bi_compile import InvarianceWarning, UncoveredOpError, explain


@torch.library.custom_op("tests::never_run", mutates_args=())
def never_run(x: torch.Tensor) -> torch.Tensor:
    raise AssertionError("a kernel ran")


never_run.register_fake(torch.empty_like)


@pytest.mark.parametrize("prepare", [lambda model: model, wrap, compiled])
def test_a_models_rewrites_are_counted(prepare):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.Softmax(-1))
        x = torch.empty(2, 8)
    found = explain(prepare(model), (x,))
    sums = [(name, "bi_compile.exact_sum", 1) for name in ("layer_norm", "softmax")]
    assert found.ok and found.rewrites == [("linear", "bi_compile.matmul", 2), *sums]
    assert "2 x linear -> bi_compile.matmul" in str(found)


def test_a_wrapped_decoder_with_gradients():
    with torch.enable_grad():
        found = explain(wrap(llama()), (), padded([prompt(3), prompt(5)]))
    assert found.ok, found
    assert {
        ("linear", "bi_compile.matmul", 8),
        ("scaled_dot_product_attention", "bi_compile.attention_for_training", 1),
    } < {*found.rewrites}


def test_everything_that_is_wrong_is_listed_with_its_line():
    def fn(x):
        x = never_run(x @ x)
        torch._dynamo.graph_break()
        x = torch.fft.rfft(x).real
        if x.sum() > 1:
            x = x + 1
        return nn.functional.dropout(x.softmax(0))

    found = explain(fn, (mixed(4, 4),))
    assert [(name, line.partition(":  ")[2]) for name, line in found.uncovered] == [
        ("tests.never_run", "x = never_run(x @ x)"),
        ("aten._fft_r2c", "x = torch.fft.rfft(x).real"),
    ]
    assert [line.partition(":  ")[2] for _, line in found.graph_breaks] == [
        "torch._dynamo.graph_break()",
        "if x.sum() > 1:",
    ]
    assert {each.source for each in found.rewrites} == {"matmul", "sum", "softmax"}
    assert (len(found.warnings), found.error, found.ok) == (1, None, False)
    assert "graph_break" in json.loads(json.dumps(found.to_dict()))["graph_breaks"][0]["reason"]


def test_a_break_in_a_loop_is_found_and_does_not_switch_compilation_off():
    def fn(x):
        for _ in range(2):
            x = x @ x
            print(end="")
        return x

    found = explain(fn, (mixed(4, 4),))
    assert [line.partition(":  ")[2] for _, line in found.graph_breaks] == ['print(end="")']
    assert [(name, line.partition(":  ")[2]) for name, line in found.outside_graphs] == [("matmul", "x = x @ x")]
    with pytest.raises(torch._dynamo.exc.Unsupported, match="print"):
        compiled(fn)(mixed(4, 4))


@pytest.mark.parametrize("breaks", [False, True])
def test_the_model_and_its_inputs_stay_as_they_were(breaks):
    class Remembers(nn.Module):
        def __init__(self):
            super().__init__()
            self.kept, self.cache, self.steps = None, {"seen": []}, nn.Buffer(torch.zeros(()))

        def forward(self, x):
            for _ in range(2):
                self.kept = x.add_(1).sin()
                self.cache["seen"].append(self.steps.add_(1))
                if breaks:
                    torch._dynamo.graph_break()
            return self.kept + 1

    model, x = Remembers(), torch.zeros(3, device=DEVICE)
    assert explain(model, (x,)).ok != breaks
    assert (model.kept, model.cache, model.steps, x.any()) == (None, {"seen": []}, 0, False)


def test_an_error_is_reported_and_not_raised():
    assert "same reduction dim" in explain(torch.mm, (mixed(2, 3), mixed(2, 3))).error
    with torch.compiler.set_stance("force_eager"):
        assert "force_eager" in explain(never_run, (mixed(2),)).error
    assert not explain(never_run, (mixed(2),)).ok
    with pytest.raises(UncoveredOpError):
        compiled(never_run)(mixed(2))


def test_a_wrapped_model_is_traced_as_wrap_traces_it():
    layer, x = nn.LSTM(4, 4, device=DEVICE), mixed(2, 3, 4)
    assert explain(wrap(layer), (x,)).ok


class Branching(nn.Linear):
    def forward(self, x):
        if x.isnan().any():
            raise ValueError("the input has a NaN")
        return self.after(super().forward(x))


def test_a_wrapped_model_that_is_not_one_graph_is_judged_as_it_will_run():
    model, x = Branching(4, 4, device=DEVICE), mixed(2, 4)
    model.after = nn.Softmax(1)
    assert not explain(model, (x,)).ok
    found = explain(wrap(model), (x,))
    assert found.ok and found.to_dict()["runs_eagerly"] and "if x.isnan()" in str(found)
    assert explain(model, (x * torch.nan,)).error == "ValueError: the input has a NaN"

    del model.after
    model.after = lambda x: nn.functional.dropout(torch.linalg.svdvals(x))
    for _ in range(2):
        found = explain(wrap(model, options={"uncovered": "warn"}), (x,))
        assert [(name, "model.after =" in line) for name, line in found.uncovered] == [("aten._linalg_svd", True)]
        assert not found.ok and len(found.warnings) == 1
    with pytest.warns(InvarianceWarning, match="svd|random") as caught:
        model(x)
    assert len(caught) == 2
