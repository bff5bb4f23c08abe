"""Pointwise code gives an element the same bits in a vector, in a tail, alone, fused or not."""

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from support import DEVICE, assert_accurate, assert_same_bits, changed, compiled, dtypes, mixed, slow

from bi_compile.passes.rules import special_functions

UNARY = """acos acosh asin asinh atan atanh cos cosh erf erfc erfinv exp exp2 expm1 lgamma log log10 log1p log2
reciprocal relu round rsqrt sigmoid sign sin sinh sqrt square tan tanh"""
BINARY = "atan2 copysign div floor_divide fmod hypot logaddexp maximum minimum pow remainder xlogy"


def every_function(x, y):
    results = {name: getattr(torch, name)(x) for name in UNARY.split()}
    results |= {name: getattr(torch, name)(x, y) for name in BINARY.split()}
    results |= {f.__name__: f(x) for f in (F.gelu, F.silu, F.mish, F.elu, F.softplus, F.logsigmoid, F.relu6)}
    return results | {"lerp": torch.lerp(x, y, 0.3), "addcmul": torch.addcmul(x, x, y), "power": 1.3**x}


@dtypes(slow(torch.bfloat16), torch.float32, slow(torch.float64))
def test_an_element_ignores_its_place_and_its_neighbours(dtype):
    x, y = mixed(2, 205, dtype=dtype)
    x[::9] = torch.tensor([torch.nan, torch.inf, -0.0, 0.0, 200.5, 7e4, 1e20, -1e-20], device=DEVICE).repeat(3)[:23]
    run = compiled(every_function)
    alone = [run(x[i : i + 1].clone(), y[i : i + 1].clone()) for i in range(len(x))]
    for name, together in run(x, y).items():
        assert_same_bits(together, torch.cat([each[name] for each in alone]), name)
    x, y = mixed(2, 205, dtype=dtype)
    for name, got in run(x.clone(), y.clone()).items():
        assert_accurate(got, lambda x, y, name=name: every_function(x, y)[name], x, y, what=name)


@dtypes(torch.bfloat16, torch.float16)
def test_a_fused_chain_rounds_after_each_operator_as_eager_does(dtype):
    def chain(x, y):
        return ((x * y + y) * 0.3 - torch.full_like(x, 0.1)).float() * 3, (x.float() * 1.1).to(dtype).float()

    x, y = mixed(2, 1000, dtype=dtype)
    assert_same_bits(compiled(chain)(x, y), chain(x, y))
    assert changed(torch.compile(chain)(x, y)[0], chain(x, y)[0]) > 0


def test_a_result_that_a_rule_or_a_decomposition_narrows_is_rounded_although_it_is_not_stored():
    def widened(x):
        results = F.gelu(x), F.layer_norm(x, (40,)), x.softmax(-1), x.sum(-1), x.var(-1), x.mean(0)
        return [each.float() * 2 for each in results]

    for wide in compiled(widened)(mixed(30, 40, dtype=torch.bfloat16)):
        assert_same_bits(wide, wide.bfloat16().float())


@dtypes(torch.bfloat16, slow(torch.float32))
@pytest.mark.parametrize("size", [7, slow(301)])
def test_a_size_or_a_number_gives_the_same_bits_as_a_constant_and_as_a_symbol(dtype, size):
    def fn(x, number):
        n = x.shape[1]
        steps = torch.arange(n, device=DEVICE)
        scaled = [x / n, x * n, x + n, x * n**-0.5, x * (1 / n), x / number, x * number, x + number, x > 1 / n]
        scaled += [torch.stack([x * (k / n) for k in range(3, 23)]), x * torch.logspace(-1, 1, n, device=DEVICE)]
        scaled += [x * int(3 * n * (1 / 3))]
        return *scaled, x.mean(1), x.var(1), (steps / n).exp(), (steps * 0.1).to(dtype) * x, x + x.new_full((), n)

    x = mixed(50, size, dtype=dtype)
    static = compiled(fn, dynamic=False)(x, 0.37)
    torch.compiler.reset()
    pairs = zip(compiled(fn, dynamic=True)(x, 0.37), static, strict=True)
    assert [index for index, pair in enumerate(pairs) if changed(*pair)] == []


@pytest.mark.parametrize("size", [2, 7])
def test_a_size_in_a_power_gives_the_same_bits_static_and_dynamic(size):
    def fn(x):
        n = x.shape[0]
        return x**n, n**x, x ** (1 / n), x**-n, torch.xlogy(x, n)

    x = mixed(size, 100).abs()
    static = compiled(fn, dynamic=False)(x)
    torch.compiler.reset()
    assert_same_bits(compiled(fn, dynamic=True)(x), static)


@pytest.mark.gpu
@dtypes(torch.float32, torch.float64)
def test_a_function_of_a_constant_has_the_bits_that_it_has_of_a_variable(dtype):
    x, y = mixed(2, 5, dtype=dtype)
    variables = compiled(every_function)(x, y)
    for index, (a, b) in enumerate(torch.stack([x, y], 1).tolist()):
        torch.compiler.reset()
        constants = compiled(
            lambda x, a=a, b=b: every_function(x.new_full((1,), a), x.new_full((1,), b)), dynamic=False
        )
        assert [name for name, got in constants(x).items() if changed(got, variables[name][index, None])] == []


def test_the_maximum_of_zeros_has_one_sign_however_it_is_spelled():
    def extremes(x):
        images, other = x.view(3, 1, 4, 10), x.flip(1)
        return {
            "amax": x.amax(1),
            "max": x.max(1).values,
            "min": x.min(1, keepdim=True).values,
            "max of all": x[2].max(),
            "aminmax": torch.stack(x.aminmax(dim=1)),
            "cummax": x.cummax(1).values,
            "maximum": torch.maximum(x, other),
            "fmin": torch.fmin(x, other),
            "clamp": x.clamp(other, other + 1),
            "hardtanh": F.hardtanh(x),
            "pool": F.max_pool2d(images, 2),
            "adaptive pool": F.adaptive_max_pool2d(images, 3),
        }

    x = torch.tensor([[0.0, -0.0], [-0.0, 0.0], [-0.0, -0.0]], device=DEVICE).repeat(1, 20)
    assert [name for name, zeros in compiled(extremes)(x).items() if zeros.signbit().any()] == []


def test_a_view_of_a_buffer_with_odd_strides_reads_what_was_written():
    def fn(x):
        heads = x.transpose(1, 2).exp()
        return heads[:, :, None].expand(1, 2, 2, 75, 33).amax(-1), heads.amin(-1)

    x = mixed(1, 75, 2, 33)
    with torch._inductor.config.patch(disable_padding_cpu=False):  # as on a GPU
        torch.testing.assert_close(compiled(fn)(x), fn(x))


def test_the_eager_special_functions_that_the_rules_call_ignore_an_elements_place():
    names = "digamma", "polygamma", *special_functions._UNARY.split(), *special_functions._BINARY
    packets = [getattr(torch.ops.aten, name if "gamma" in name else f"special_{name}") for name in names]
    x, checked = mixed(2, 67, device="cpu").abs(), set()
    for packet in packets:
        operator = getattr(packet, "default", None)
        if operator is None or operator.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            continue
        for values in (x, x.double()):

            def call(columns, operator=operator):
                kinds = [str(argument.type) for argument in operator._schema.arguments]
                return operator(*(columns[i] * 3 if kind == "Tensor" else 2 for i, kind in enumerate(kinds)))

            assert_same_bits(call(values), torch.cat([call(column) for column in values.split(1, 1)]), operator)
        checked.add(packet.__name__)
    assert {"digamma", "polygamma", "special_zeta"} <= checked


def test_a_size_above_the_whole_numbers_of_float32_is_not_rounded():
    def fn(x):
        return x[:3] * (3.141592653589793 / x.shape[0])

    x = torch.ones(2**24 + 1, device=DEVICE)
    assert_same_bits(compiled(fn, dynamic=True)(x), fn(x))
