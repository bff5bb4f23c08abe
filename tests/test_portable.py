"""The option `portable`: how it reaches each executor, and what it refuses."""

import copy
import functools
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import DEVICE, assert_close_to, assert_same_bits, compiled, dtypes, mixed
from tiny_models import llama
from torch import nn

import bi_compile
from bi_compile import InvarianceWarning, UncoveredOpError, fingerprint, set_batch_invariant_mode
from bi_compile.kernels.runtime.library import KERNELS, PORTABLE
from bi_compile.passes.audit import portability
from bi_compile.passes.audit.classify import Kind, name_of

OPTIONS = {"portable": True}


def in_the_mode(function, **others):
    return set_batch_invariant_mode(portable=True, **others)(function)


def in_a_graph(function, **others):
    return compiled(function, options=OPTIONS | others)


each_executor = pytest.mark.parametrize("executor", [in_the_mode, in_a_graph])
REFUSED = {
    "sinh": (torch.sinh, "aten.sinh has no portable form.*math library"),
    "atan2": (lambda x: torch.atan2(x, x + 1), "aten.atan2 .*math library"),
    "special": (torch.special.bessel_j0, "torch.special.bessel_j0 .*math library"),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), "aten.logcumsumexp .*math library"),
    "float64": (lambda x: x.double().cos(), "aten.cos .*float64"),
    "inside another": (lambda x: F.gelu(x.double()), "aten.(gelu|erf) .*float64"),
    "attention": (lambda x: F.scaled_dot_product_attention(*[x.double()[None]] * 3), "A float64 attention"),
}


@each_executor
@pytest.mark.parametrize("case", REFUSED)
def test_what_follows_the_machine_is_refused_by_name(executor, case):
    (function, words), x = REFUSED[case], mixed(4, 8)
    for _ in range(5):  # which records the call
        set_batch_invariant_mode()(function)(x)
    with pytest.raises(UncoveredOpError, match=f"(?s){words}"):
        executor(function)(x)


def test_a_refusal_may_be_a_warning_and_is_an_error_again_afterwards():
    x = mixed(4, 8)
    with pytest.warns(InvarianceWarning, match="aten.sinh has no portable form"):
        got = [in_the_mode(torch.sinh, uncovered="warn")(x) for _ in range(5)]
    assert_same_bits(got[-1], set_batch_invariant_mode()(torch.sinh)(x))
    with pytest.raises(UncoveredOpError):
        in_the_mode(torch.sinh)(x)


def test_exact_steps_in_float64_are_portable():
    def function(x):
        return (x.double() ** 2 / 3).sqrt().sum(0).cumsum(0).fmod(0.3)

    x = mixed(4, 8)
    assert_same_bits(in_the_mode(function)(x).cpu(), set_batch_invariant_mode()(function)(x.cpu()))


def test_each_of_our_operators_is_portable_or_refused_on_purpose():
    def is_unknown(operator):
        return portability.obstacle(Kind.OURS, operator, [torch.ones(1)], {}) == (
            name_of(operator),
            portability.UNKNOWN,
        )

    unknown = {
        name_of(each).partition(".")[2] for each in KERNELS if "special" not in name_of(each) and is_unknown(each)
    }
    assert unknown <= {"flashinfer_attention", "flashinfer_paged_attention", "page_table", "refused_gradient"}


@pytest.mark.gpu
@each_executor
def test_what_only_a_gpu_has_is_refused(executor, monkeypatch):
    x = mixed(32, 32)
    with pytest.raises(UncoveredOpError, match="A float64 product"):
        executor(F.linear)(x.double(), x.double())
    with torch.autocast("cuda"), pytest.raises(UncoveredOpError, match="Autocast has no portable form"):
        executor(lambda x: F.linear(x, x))(x)
    a, scales = x.to(torch.float8_e4m3fn), x[:, :1].contiguous()
    with pytest.raises(UncoveredOpError, match="A product in fp8"):
        executor(lambda: torch._scaled_mm(a, a.T, scales, scales.T, out_dtype=torch.bfloat16))()
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    with pytest.raises(UncoveredOpError, match="A product in TF32"):
        executor(lambda x: F.linear(x, x + 1))(x)


@pytest.mark.gpu
def test_autocast_is_refused_without_a_linear_layer():
    x = mixed(2, 2, 4, 4)
    with torch.autocast("cuda"), pytest.raises(UncoveredOpError, match="Autocast"):
        bi_compile.wrap(nn.Softmax(1), options=OPTIONS)(x)
    with pytest.raises(UncoveredOpError, match="Autocast"):
        in_the_mode(torch.autocast("cuda")(F.conv2d))(x, x)


@pytest.mark.filterwarnings("ignore:torch.range")
@pytest.mark.parametrize(("name", "arguments"), [("kaiser_window", [400]), ("range", [0, 40, 0.1])])
def test_a_factory_that_only_pytorch_has_a_kernel_for_is_refused(name, arguments):
    make = functools.partial(getattr(torch, name), *arguments)
    assert_same_bits(set_batch_invariant_mode()(make)(), make())
    with pytest.raises(UncoveredOpError, match=f"{name} has no portable form"):
        in_the_mode(make)()


@pytest.mark.gpu
@pytest.mark.parametrize(("forward", "backward"), [(True, None), (True, False), (False, True)])
@torch.enable_grad()
def test_attention_has_the_right_gradient_if_the_mode_changes_before_its_backward_pass(forward, backward):
    x, upstream = mixed(1, 2, 300, 32).requires_grad_(), mixed(1, 2, 300, 32)
    with set_batch_invariant_mode(portable=forward):
        out = F.scaled_dot_product_attention(x, x, x)
    with set_batch_invariant_mode(backward is not None, portable=bool(backward)):
        (got,) = torch.autograd.grad(out, x, upstream)
    (exact,) = torch.autograd.grad(F.scaled_dot_product_attention(*[x.double()] * 3), x, upstream.double())
    assert_close_to(got, exact.double(), 100)


def test_bad_options(monkeypatch):
    with pytest.raises(ValueError, match="'portable' cannot be 'yes'"):
        bi_compile.wrap(nn.Linear(2, 2), options={"portable": "yes"})
    with pytest.raises(ValueError, match="FlashInfer engine has no portable form"):
        in_a_graph(torch.neg, attention="flashinfer")(mixed(3))
    monkeypatch.setenv("BI_COMPILE_ATTENTION", "flashinfer")
    with pytest.raises(ValueError, match="FlashInfer engine has no portable form"):
        in_the_mode(torch.neg)(mixed(3))


@pytest.fixture
def portable_calls(monkeypatch):
    """The names of the portable operators in each graph that is compiled."""
    from bi_compile.passes import pipeline

    def note(graph):
        found.extend(name_of(node.target) for node in graph.nodes if node.target in (*PORTABLE, *PORTABLE.values()))

    found = []
    monkeypatch.setattr(pipeline, "LAST_NUMERICS", [*pipeline.LAST_NUMERICS, note])
    with torch._inductor.config.patch(force_disable_caches=True):
        yield found


@torch.enable_grad()
def test_a_graph_and_its_backward_call_only_portable_kernels(portable_calls):
    x = mixed(1, 2, 5, 16).requires_grad_()
    in_a_graph(lambda x: F.scaled_dot_product_attention(x, x, x) @ x.mT)(x).sum().backward()
    wanted = "attention_for_training", "attention_backward", "anchored_matmul"
    assert set(portable_calls) == {f"bi_compile.portable_{name}" for name in wanted}


@dtypes(torch.float32, torch.bfloat16, torch.float16)
@torch.enable_grad()
def test_a_wrapped_model_has_the_gradients_of_a_cpu(dtype):
    layer, x = (
        nn.TransformerEncoderLayer(40, 2, 48, 0.0, "gelu", batch_first=True).to(dtype),
        mixed(3, 20, 40, dtype=dtype),
    )

    def gradients(device, **options):
        model = pickle.loads(pickle.dumps(bi_compile.wrap(copy.deepcopy(layer).to(device), options=options)))
        model(x.to(device)).backward(x.to(device))
        return [each.grad.cpu() for each in model.parameters()]

    assert_same_bits(gradients(DEVICE, **OPTIONS), gradients("cpu"))


@pytest.mark.gpu
@each_executor
@dtypes(torch.float32, torch.bfloat16)
@torch.enable_grad()
def test_norms_have_the_formulas_of_a_cpu(executor, dtype):
    norms = nn.ModuleList([nn.LayerNorm(40), nn.RMSNorm(40), nn.GroupNorm(2, 6), nn.InstanceNorm1d(6, affine=True)])
    for weight in norms.to(dtype).parameters():
        weight.data = mixed(*weight.shape, dtype=dtype, device="cpu")
    x = mixed(3, 6, 40, dtype=dtype, device="cpu")

    def results(device):
        own, inputs = copy.deepcopy(norms).to(device), [x.to(device, copy=True).requires_grad_() for _ in norms]
        outs = executor(lambda inputs: [norm(x) for norm, x in zip(own, inputs, strict=True)])(inputs)
        gradients = in_the_mode(torch.autograd.grad)(outs, [*inputs, *own.parameters()], [x.to(device)] * len(outs))
        return [each.cpu() for each in (*outs, *gradients)]

    assert_same_bits(results("cuda"), results("cpu"))


@pytest.mark.usefixtures("without_inductor")
def test_what_has_options_of_its_own_does_not_drop_the_callers():
    x = mixed(3, 4)
    with pytest.raises(ValueError, match=r"A compiled graph is not portable.*torch\.compile"):
        in_the_mode(compiled(torch.neg))(x)
    for compile in (False, True):
        (model := bi_compile.wrap(nn.Linear(4, 4).to(DEVICE), compile=compile))(x)
        with pytest.raises(ValueError, match=r"A wrapped model is not portable.*wrap"):
            in_the_mode(model)(x)


class Sinh(nn.Module):
    def forward(self, x):
        return x.sinh()


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("options", [None, {"portable": False}])
def test_a_portable_model_stays_so_in_a_graph_that_is_not(options):
    model = bi_compile.wrap(Sinh(), options=OPTIONS)
    with pytest.raises(UncoveredOpError, match="no portable form"):
        compiled(lambda x: model(x), fullgraph=False, options=options)(mixed(3))
    assert [each.operator for each in bi_compile.explain(model, (mixed(3),)).uncovered] == ["aten.sinh"]


@pytest.mark.usefixtures("without_inductor")
def test_a_break_is_covered_only_by_a_portable_mode():
    def function(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    with set_batch_invariant_mode(), pytest.warns(InvarianceWarning, match=r"mode\(portable=True\)"):
        compiled(function, fullgraph=False, options=OPTIONS)(mixed(3))


def test_frequencies_that_follow_the_machine_are_pointed_out(tmp_path):
    llama(head_dim=128, rope_parameters={"rope_type": "default", "rope_theta": 1e6}).save_pretrained(tmp_path)
    load = functools.partial(transformers.AutoModel.from_pretrained, tmp_path)
    with pytest.warns(InvarianceWarning, match="frequencies of LlamaRotaryEmbedding"):
        bi_compile.wrap(load().to(DEVICE), options=OPTIONS)
    with warnings.catch_warnings():
        warnings.simplefilter("error", InvarianceWarning)
        bi_compile.wrap(load())
        bi_compile.wrap(in_the_mode(load)().to(DEVICE, torch.bfloat16), options=OPTIONS)
        bi_compile.wrap(in_the_mode(load)().to(DEVICE), options=OPTIONS)


def test_the_fingerprint_leaves_the_machine_out():
    usual, found = fingerprint("cpu"), fingerprint("cpu", portable=True)
    assert found == fingerprint("cuda", portable=True) == usual | {"device": None, "libc": None}
