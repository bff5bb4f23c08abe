"""The guarantee holds, or the user is told."""

import inspect
import threading
import warnings

import pytest
import torch
import torch._inductor.config
from support import DEVICE, assert_same_bits, compiled, mixed, python
from torch._dynamo.utils import counters

import bi_compile
from bi_compile import InvarianceWarning, UncoveredOpError, declarations


@torch.library.custom_op("tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@torch.library.custom_op("tests::in_place", mutates_args=("x",))
def in_place(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("tests::opaque_backward", mutates_args=())
def opaque_backward(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


opaque.register_fake(torch.empty_like)
opaque_backward.register_fake(torch.empty_like)
opaque_backward.register_autograd(lambda _, gradient: opaque(gradient))


@pytest.fixture(autouse=True)
def nothing_declared(monkeypatch):
    monkeypatch.setattr(declarations, "declared", set())


def eigenvalues(x):
    values, _ = torch.linalg.eigh(x)
    return values


def test_a_refusal_names_the_operator_the_line_and_the_way_out():
    with pytest.raises(UncoveredOpError) as refusal:
        compiled(eigenvalues)(torch.eye(3, device=DEVICE))
    operator, line, advice = str(refusal.value).splitlines()
    assert "linalg_eigh has no batch-invariant form" in operator
    assert f"test_backend.py:{eigenvalues.__code__.co_firstlineno + 1} in eigenvalues" in line
    assert line.endswith("values, _ = torch.linalg.eigh(x)")
    assert '{"uncovered": "warn"}' in advice


@pytest.mark.parametrize("fn, name", [
    (lambda x: in_place(x), "tests.in_place"),
    (lambda x: torch.cond(x.sum() > 0, lambda x: opaque(x), torch.clone, (x,)), "tests.opaque"),
    (lambda x: opaque(x.long()), "tests.opaque"),
    (lambda x: torch.fft.rfft(x), "fft"),
    (lambda x: x.cfloat() @ x.cfloat(), "aten.mm"),
], ids=["mutation", "branch", "integers", "fft", "complex"])  # fmt: skip
def test_an_operator_cannot_hide(fn, name):
    with pytest.raises(UncoveredOpError, match=name):
        compiled(fn)(mixed(4, 4))


def test_suppress_errors_hides_neither_a_refusal_nor_a_crash(monkeypatch):
    with torch._dynamo.config.patch(suppress_errors=True), pytest.warns(InvarianceWarning, match="suppress_errors"):
        with pytest.raises(UncoveredOpError):
            compiled(eigenvalues, fullgraph=False)(torch.eye(3, device=DEVICE))
        monkeypatch.setattr("bi_compile.backend.compile_graph", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            compiled(lambda x: x + 1, fullgraph=False)(mixed(3))


def test_warn_runs_the_operator_and_says_so_once_even_with_a_warm_cache():
    for _ in range(2):
        torch.compiler.reset()
        run = compiled(lambda x: opaque(x), options={"uncovered": "warn"})
        with pytest.warns(InvarianceWarning, match="tests.opaque") as said:
            for x in (mixed(2), mixed(3)):
                assert_same_bits(run(x), x)
        assert sum(each.category is InvarianceWarning for each in said) == 1
    with pytest.raises(UncoveredOpError):
        compiled(lambda x: opaque(x))(mixed(2))


@pytest.mark.parametrize("spelling", [opaque, torch.ops.tests.opaque, torch.ops.tests.opaque.default], ids=type)
def test_a_declared_operator_runs_even_after_a_refusal(spelling):
    run, x = compiled(lambda x: opaque(x)), mixed(2)
    with pytest.raises(UncoveredOpError):
        run(x)
    assert bi_compile.declare_invariant(spelling) is spelling
    assert_same_bits(run(x), x)


def test_only_an_operator_can_be_declared():
    with pytest.raises(TypeError, match="custom op"):
        bi_compile.declare_invariant(torch.linalg.eigh)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_uncovered_backward_is_refused_only_when_it_runs(dynamic):
    bi_compile.declare_invariant(opaque_backward)
    with torch.enable_grad():
        result = compiled(lambda x: opaque_backward(x).sum(), dynamic=dynamic)(mixed(5).requires_grad_())
        with pytest.raises(UncoveredOpError, match="opaque has"):
            result.backward()


def test_dropout_runs_with_a_warning():
    with pytest.warns(InvarianceWarning, match="random operator"):
        assert 0 < compiled(torch.nn.Dropout())(torch.ones(100, device=DEVICE)).count_nonzero() < 100


def test_a_graph_break_warns_and_a_whole_graph_does_not():
    def broken(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x

    with pytest.warns(InvarianceWarning, match=r"(?s)graph breaks.*test_backend.py") as caught:
        compiled(lambda x: broken(x) * 2, fullgraph=False)(mixed(2))
    assert [each.category for each in caught].count(InvarianceWarning) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", InvarianceWarning)
        compiled(lambda x: x + 1, fullgraph=False)(mixed(2))


def test_a_break_before_the_first_operator_warns_too(without_inductor):
    def broken(x):
        print(end="")
        return x + 1

    with pytest.warns(InvarianceWarning, match=r"(?s)graph breaks.*print\(end"):
        compiled(broken, fullgraph=False)(mixed(3, 2))


@pytest.mark.parametrize("arguments, message", [
    ({"mode": "lite"}, "no mode 'lite'"),
    ({"options": {"uncoverd": "warn"}}, "Did you mean 'uncovered'"),
    ({"options": {"uncovered": "ignore"}}, "cannot be 'ignore'"),
    ({"options": {"pattern_matcher": True}}, "'pattern_matcher' must stay False"),
    ({"options": {"cpp.min_chunk_size": 1}}, "'cpp.min_chunk_size' is not known"),
    ({"options": {"triton.cudagraphs": "no"}}, "wrong type"),
])  # fmt: skip
def test_a_wrong_option_is_refused_by_name(arguments, message):
    with pytest.raises(ValueError, match=message):
        compiled(lambda x: x + 1, **arguments)(mixed(2))


@pytest.mark.parametrize("name", ["epilogue_fusion", "prologue_fusion"])
def test_a_templates_fusion_is_accepted_and_stays_off(name, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "bi_compile.passes.inductor.driver.compile_with_rules",
        lambda module, _, settings, *__: seen.append(settings[name]) or module.forward,
    )
    compiled(lambda x: x + 1, options={name: True})(mixed(2))
    assert seen == [False]


@pytest.mark.skipif("recompile_limit" not in inspect.signature(torch.compile).parameters, reason="a newer argument")
def test_a_recompile_limit_of_its_own_is_refused():
    with pytest.raises(ValueError, match="recompile_limit"):
        compiled(lambda x: x + 1, recompile_limit=2)(mixed(2))


def test_no_thread_reaches_the_recompile_limit():
    run = compiled(lambda x, size: (x[:size], torch.compiler.is_compiling()), fullgraph=False, dynamic=False)
    x, answers = mixed(20), []
    run(x, 1)
    thread = threading.Thread(target=lambda: answers.extend(run(x, size)[1] for size in range(2, 14)))
    thread.start()
    thread.join()
    assert answers == [True] * 12


def test_a_second_compilation_is_served_from_the_cache_but_stock_is_not():
    def fn(x):
        return torch.einsum("ik,jk->ij", x, x)

    x = mixed(30, 1000)
    ours = compiled(fn)(x)
    torch.compiler.reset()
    counters.clear()
    assert_same_bits(compiled(fn)(x), ours)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert_same_bits(torch.compile(fn)(x), fn(x))
    assert not torch.equal(ours, fn(x))


def test_compiling_leaves_pytorch_as_it_was_and_says_nothing(tmp_path):
    """In a process of its own, so that what the very first compilation leaves behind is seen too."""
    program = """
import contextlib, logging, os, sys, torch, torch._inductor.compile_fx
from torch._inductor.codegen import cpp, triton

def state():
    configs = torch._inductor.config, torch._dynamo.config, torch._functorch.config
    found = {f"{each.__name__}.{name}": value for each in configs for name, value in each.get_config_copy().items()}
    classes = cpp.CppOverrides, cpp.CppVecOverrides, cpp.CppKernel, triton.TritonKernel, triton.TritonPrinter
    found |= {each.__name__: dict(vars(each)) for each in classes}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("_")}
    return found | {"linear": dict(torch.ops.aten.linear.default.py_kernels)} | environment

torch._inductor.config.fx_graph_cache = False
torch._inductor.runtime.cache_dir_utils.cache_dir()
logging.getLogger("torch.utils.cpp_extension").addHandler(logging.StreamHandler(sys.stdout))
before, x = state(), torch.eye(3, device="cuda" if torch.cuda.is_available() else "cpu")
torch.compile(lambda x: torch.nn.functional.linear(x, x).exp(), backend="batch_invariant")(x)
with contextlib.suppress(RuntimeError):
    torch.compile(lambda x: torch.linalg.eigh(x), backend="batch_invariant")(x)
after = state()
print(*sorted(name for name in before | after if before.get(name) != after.get(name)))
"""
    limits = [f"torch._dynamo.config.{name}recompile_limit" for name in ("accumulated_", "")]
    assert python(program, tmp_path) == limits


def test_it_works_without_an_import_and_without_triton(tmp_path):
    program = """
import sys
sys.modules["triton"] = None
import torch
attend = lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x @ x).sum()
print(torch.compile(attend, backend="batch_invariant", fullgraph=True)(torch.ones(2, 2)).item())
"""
    assert python(program, tmp_path) == ["8.0"]


def test_an_untested_torch_gets_one_warning(monkeypatch, only_dynamo):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.99.0"))
    with pytest.warns(UserWarning, match="tested with torch .* 2.99.0") as said:
        compiled(lambda x: x + 1)(mixed(2))
        compiled(lambda x: x + 2)(mixed(2))
    assert sum("tested with" in str(each.message) for each in said) == 1


@pytest.mark.parametrize("target, replacement, message", [
    ("bi_compile.passes.inductor.driver.compile_fx", lambda graph, *_, **__: graph.forward, "bi_compile's audit"),
    ("torch._inductor.compile_fx._recursive_post_grad_passes", lambda *_, **__: None, "bi_compile's last pass"),
    ("bi_compile.passes.inductor.settings.PINNED", {"renamed": True}, "Inductor's renamed"),
], ids=["audit", "pass", "setting"])  # fmt: skip
def test_a_hook_that_pytorch_has_dropped_is_an_error(monkeypatch, target, replacement, message):
    monkeypatch.setattr(target, replacement)
    with torch._inductor.config.patch(fx_graph_cache=False), pytest.raises(RuntimeError, match=message):
        compiled(lambda x: x.t())(mixed(2, 3))


def test_a_patch_whose_target_is_gone_is_an_error_and_leaves_no_other_in_place(monkeypatch):
    from torch._inductor import lowering
    from torch._inductor.codegen.cpp import CppKernel

    stock = lowering.get_constant_value
    monkeypatch.delattr(CppKernel, "cache_dtype_convert")
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        pytest.raises(RuntimeError, match="needs cache_dtype_convert"),
    ):
        compiled(lambda x: x.t() * 1.5)(mixed(2, 3))
    assert lowering.get_constant_value is stock


@pytest.mark.skipif(torch.__version__ < "2.16", reason="a newer option")
def test_a_nested_region_cannot_change_a_pinned_setting():
    from torch._higher_order_ops.invoke_subgraph import get_invoke_subgraph_compile_options

    with torch._dynamo.config.patch(enable_invoke_subgraph_regional_compile=True):
        options = get_invoke_subgraph_compile_options({"fallback_by_default": True})
        region = torch.compiler.nested_compile_region(options=options)(lambda x: x.sigmoid())
        with pytest.raises(UncoveredOpError, match="invoke_subgraph"):
            compiled(lambda x: region(x) + region(x * 2))(mixed(5))


def test_a_lazily_negated_input_is_refused():
    graph, z = compiled(lambda x: x * 2), torch.randn(4, 8, dtype=torch.complex64, device=DEVICE)
    assert_same_bits(graph(z.imag), z.imag * 2)
    with pytest.raises(ValueError, match="resolve_neg"):
        graph(z.conj().imag)


def test_a_graph_takes_the_branch_of_a_call_that_is_not_exported(only_dynamo):
    def asking(x):
        return x + torch.compiler.is_exporting()

    assert compiled(asking)(torch.zeros(1)).item() == 0
