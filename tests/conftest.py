import gc
import os
import sys
import types

import hypothesis
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

for profile, examples in (("long", 3000), ("quick", 60)):
    hypothesis.settings.register_profile(
        profile,
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
hypothesis.settings.load_profile("quick")
pytest.register_assert_rewrite("support", "fast_loop")


def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="add this machine's golden hashes")


def pytest_collection_finish():
    gc.freeze()  # or each collection goes through all that torch and transformers have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    if state := sys.modules.get("accelerate.state"):  # a Trainer leaves its precision there
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def triton_device(monkeypatch):
    """The GPU, or else the CPU under Triton's interpreter, whose product is made an ascending chain as the GPU's is."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        return "cuda"
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    def ascending_dot(self, a, b, total, *_):
        result = total.data.copy()
        left, right = a.data.astype(result.dtype), b.data.astype(result.dtype)
        with np.errstate(all="ignore"):
            for k in range(left.shape[-1]):
                result += left[..., :, k, None] * right[..., None, k, :]
        return interpreter.TensorHandle(result, total.dtype.scalar)

    def typed_binary_op(self, *arguments, stock=interpreter.InterpreterBuilder.binary_op):
        """Triton 3.9's gives a comparison its operands' type, and then refuses it as a mask."""
        result = stock(self, *arguments)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    builder = interpreter.interpreter_builder
    monkeypatch.setattr(type(builder), "binary_op", typed_binary_op)
    precisions = (*builder.options.allowed_dot_input_precisions, "bf16x6")
    monkeypatch.setattr(type(builder), "create_dot", ascending_dot)
    monkeypatch.setattr(builder, "options", type(builder.options)(allowed_dot_input_precisions=precisions))
    return "cpu"


@pytest.fixture
def without_inductor(monkeypatch):
    """For tests of what Dynamo is given. Graphs run node by node, after the rules and the audit."""
    from support import node_by_node

    monkeypatch.setattr("bi_compile.backend.compile_graph", lambda module, inputs, *_: node_by_node(module, inputs))


@pytest.fixture
def with_our_pointwise(monkeypatch):
    """As `without_inductor`, whose pointwise operators are stock. Here the eager executor gives them our bits."""
    from support import node_by_node

    from bi_compile.eager import backward, state

    def compile_graph(module, inputs, _, engine, declared, report, portable):
        graph = node_by_node(module, inputs)
        settings = state.Settings("error", engine, portable=portable)
        return lambda *inputs: backward.run_with_gradients(settings, graph, inputs, {})

    monkeypatch.setattr("bi_compile.backend.compile_graph", compile_graph)


@pytest.fixture
def inductor_on_gpu(request):
    """For a whole model's backward pass, which Inductor takes minutes to compile for a CPU."""
    if not torch.cuda.is_available():
        request.getfixturevalue("without_inductor")


@pytest.fixture
def only_dynamo(monkeypatch):
    monkeypatch.setattr("bi_compile.backend.compile_graph", lambda module, *_: module.forward)
    torch._dynamo.utils.counters.clear()


@pytest.fixture
def install_flashinfer(monkeypatch):
    """Puts a module in FlashInfer's place, and lets it serve CPU tensors too."""
    from bi_compile.kernels.attention import flashinfer_engine as engine
    from bi_compile.kernels.attention import flashinfer_op as flashinfer_attention

    def forget():
        engine.package.cache_clear()
        engine._checked.clear()

    def obstacle(q, v, stock=flashinfer_attention.obstacle):
        return stock(types.SimpleNamespace(is_cuda=True, dtype=q.dtype, shape=q.shape), v)

    forget()
    monkeypatch.setattr(flashinfer_attention, "obstacle", obstacle)
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield lambda module: monkeypatch.setitem(sys.modules, "flashinfer", module)
    forget()


@pytest.fixture
def no_graphs_yet():
    torch._dynamo.utils.counters.clear()


@pytest.fixture
def due(monkeypatch):
    """Compiling pays while this list has an item."""
    monkeypatch.setattr("bi_compile.wrapping.budget.Price.is_met_by", lambda *_: bool(switch))
    return (switch := [])
