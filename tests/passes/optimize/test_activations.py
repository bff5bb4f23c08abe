"""An activation that is moved into a product's operator keeps its bits."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same_bits, compiled, dtypes, mixed, slow
from torch._inductor.utils import run_and_get_code

from bi_compile import set_batch_invariant_mode
from bi_compile.kernels.pointwise.activation import Activation
from bi_compile.passes.optimize import activations
from bi_compile.passes.programs import trace

FUSED = {
    "gelu": lambda gate, up: F.gelu(up),
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "gate last": lambda gate, up: up - F.gelu(gate, approximate="tanh") / 3,
    "gelu in steps": lambda gate, up: 0.5 * up * (1 + torch.tanh(0.7978845608 * (up + 0.044715 * up**3))),
    "squared relu": lambda gate, up: up.relu().square(),
    "in float32": lambda gate, up: (up.float() * torch.sigmoid(1.702 * up.float())).to(up.dtype),
    "of both": lambda gate, up: F.gelu(gate + up),
}
LEFT = {
    "a row's maximum": lambda gate, up: up - up.amax(-1, keepdim=True),
    "another place": lambda gate, up: F.silu(gate) * up.flip(-1),
    "one column": lambda gate, up: F.silu(gate[..., :1]) * up,
}


def feed_forward(activation):
    def run(x, gate, up, down, bias):
        return F.linear(activation(F.linear(x, gate, bias), F.linear(x, up, bias)), down)

    return run


def operands(rows, width, inner, dtype):
    x, gate, up, down, bias = (
        mixed(*shape, dtype=dtype) / 16
        for shape in [(2, rows // 2, width), *[(inner, width)] * 2, (8, inner), (inner,)]
    )
    x[0, 0], x[0, 1], x[0, 2, 0], bias[:9] = 0, x[0, 1] * 1e-38, torch.inf, -0.0
    return x, gate, up, down, bias


def code_with_the_eager_bits(function, inputs, **settings):
    got, (code,) = run_and_get_code(compiled(function, **settings), *inputs)
    with set_batch_invariant_mode():
        assert_same_bits(got, function(*inputs))
    return code


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(activations, "DEVICES", {DEVICE})
    monkeypatch.setattr(activations, "LEAST_OUTPUTS", 0)
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


@dtypes(torch.bfloat16, slow(torch.float16))
@pytest.mark.parametrize("name", [*FUSED, *map(slow, LEFT)])
def test_the_pass_changes_no_bit(at_any_size, name, dtype):
    code = code_with_the_eager_bits(feed_forward((FUSED | LEFT)[name]), operands(10, 32, 48, dtype), dynamic=True)
    assert ("activated_matmul(" in code) == (name in FUSED)


@pytest.mark.parametrize("name", FUSED)
def test_a_table_and_the_rest_of_an_activation_give_its_bits(name):
    values = torch.arange(2**16, device=DEVICE).to(torch.int16).view(torch.bfloat16)
    given = values[torch.randperm(2**16, device=DEVICE)], values
    stand_ins = [x[:2].clone() for x in given]
    used = [0, 1] if name in ("swiglu", "gate last", "of both") else [1]
    found = trace(lambda: FUSED[name](*stand_ins), [stand_ins[place] for place in used])
    whole, given = Activation.of(found.program, found.constants), [given[place] for place in used]
    assert (whole.for_a_table() is None) == (name == "of both")
    if name != "of both":
        key, costly, rest = whole.for_a_table()
        looked_up = costly(values)[given[key].view(torch.uint16).long()]
        assert_same_bits(rest(*given, looked_up), whole(*given))


def test_a_product_that_is_read_again_stays(at_any_size):
    def run(x, _, up, down, bias):
        return F.gelu(inner := F.linear(x, up, bias)) @ down.T, inner

    assert "activated_matmul(" not in code_with_the_eager_bits(run, operands(10, 32, 48, torch.bfloat16))


@pytest.mark.gpu
@dtypes(torch.bfloat16, torch.float16)
@pytest.mark.parametrize("biased", [False, True])
def test_one_kernel_has_the_bits_of_two(dtype, biased):
    from bi_compile.kernels.matmul.activated_gpu import launcher
    from bi_compile.kernels.runtime.chip import chip_of

    *inputs, bias = operands(4106, 2056, 5136, dtype)
    launcher.known.clear()
    names = [*FUSED][biased::2]
    for name in names:
        code_with_the_eager_bits(feed_forward(FUSED[name]), (*inputs, bias if biased else None))
    kernels = {plan.launches[-1].kernel.hash for plan in launcher.known.values()}
    assert len(kernels) == len(names) * chip_of(bias.device).runs_gluon


@pytest.mark.gpu
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_each_finite_value_of_bfloat16_finds_its_entry(is_shuffled):
    """In order, a thread's values are all usual or all not. The product with the identity leaves them as they are."""
    from bi_compile.kernels.matmul.activated_gpu import launcher
    from bi_compile.kernels.pointwise.program import Step, program_of
    from bi_compile.kernels.runtime.chip import chip_of

    bits = (torch.randperm if is_shuffled else torch.arange)(2**16, device="cuda")
    x = bits.to(torch.uint16).view(torch.bfloat16).nan_to_num(0, 0, 0).view(128, 512)
    if not chip_of(x.device).runs_gluon:
        pytest.skip("this GPU has no such kernel")
    steps = Step("input", (0,)), Step("sin", (0,)), Step("to_bfloat16", (1,))
    sine, identity = Activation.of(program_of(steps, (2,), torch.float32), []), torch.eye(512).to(x).T
    launcher((got := torch.empty_like(x), x, identity, None), sine)
    assert_same_bits(got, sine(torch.ops.bi_compile.matmul(x, identity, None, x.dtype, False)))
