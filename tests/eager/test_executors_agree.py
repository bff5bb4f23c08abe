"""The eager executor has the bits of the compiled one. `python tests/executors.py` sweeps the whole database."""

import random

import pytest
import torch
import torch.nn.functional as F
from cases import FAMILIES, WITHOUT_BACKWARD
from support import DEVICE, assert_same_bits, changed, compiled, dtypes, mixed, rewritten, slow

from bi_compile import set_batch_invariant_mode as mode

SPECIAL = [torch.nan, torch.inf, -torch.inf, -0.0, 0.0, 200.5, 7e4, 1e20, -1e-20, 1e-40, -1e-44, 3e38, 0.5, -2.5]
UNARY = """abs acos asinh atan ceil cos cosh erf erfc erfinv exp exp2 expm1 floor frac lgamma log log10 log1p log2 neg
reciprocal relu round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc nan_to_num"""
BINARY = (
    "add atan2 copysign div floor_divide fmod hypot logaddexp maximum minimum mul nextafter pow remainder sub xlogy"
)
STEPS = [
    *(lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY.split()),
    *(getattr(torch, name) for name in BINARY.split()),
    *(
        lambda x, y, f=f: f(x)
        for f in (F.gelu, F.silu, F.mish, F.elu, F.softplus, F.logsigmoid, F.hardswish, F.normalize)
    ),
    *(lambda x, y, n=n: x**n for n in (2, 3, -1, -0.5, 0.37, 7)),
    *(lambda x, y, n=n: (x + n) * n - x / n for n in (0.1, 3, 1e-3)),
    lambda x, y: F.glu(torch.cat([x, y.to(x.dtype)])[None], 1)[0],
    lambda x, y: 1.3**x,
    lambda x, y: 0.7 / x - (0.1 - y),
    lambda x, y: torch.add(x, y, alpha=0.3),
    lambda x, y: torch.addcmul(x, x, y.to(x.dtype), value=0.3),
    lambda x, y: torch.addcdiv(x, x, y.to(x.dtype), value=0.3),
    lambda x, y: (x * 1).addcmul_(x, y.to(x.dtype), value=0.3).addcdiv_(x, y.to(x.dtype), value=0.7).add_(x, alpha=0.3),
    lambda x, y: torch.lerp(x, y.to(x.dtype), 0.7),
    lambda x, y: torch.where(x > 0.1, x, y).masked_fill(y <= x, 0.3),
    lambda x, y: x.clamp(-0.3, 0.7),
    lambda x, y: x * y[0, 0].float(),
    lambda x, y: x + y[0, 0].double(),
    lambda x, y: x * torch.arange(250, 250 + x.shape[1], device=x.device),
    lambda x, y: x + torch.arange(0, 0.1 * x.shape[1] - 0.05, 0.1, device=x.device, dtype=x.dtype),
    lambda x, y: x.float(),
    lambda x, y: x.bfloat16(),
    lambda x, y: x.half().to(y.dtype),
    lambda x, y: x.softmax(0) + y.log_softmax(1),
    lambda x, y: x - y.mean(1, keepdim=True) + y.sum(0),
    lambda x, y: x * y.var(1, keepdim=True) - y.amax(0),
    lambda x, y: F.layer_norm(x, x.shape[1:], x[0], x[1]),
    lambda x, y: F.rms_norm(x, x.shape[1:], x[0]),
    lambda x, y: x.cumsum(1),
    lambda x, y: (x @ y.to(x.dtype).T) @ x,
]


def in_mode(fn, *args):
    with mode():
        return fn(*args)


def differing(got, want):
    return [name for name in want if changed(got[name], want[name])]


@dtypes(torch.bfloat16, slow(torch.float16), torch.float32, slow(torch.float64))
def test_each_step_on_ordinary_and_special_values(dtype):
    def each_step(x, y):
        return {place: step(x, y) for place, step in enumerate(STEPS)}

    run, (x, y) = compiled(each_step), mixed(2, 20, 45, dtype=dtype)
    assert differing(in_mode(each_step, x, y), run(x, y)) == []
    assert len(differing(each_step(x, y), run(x, y))) > 3
    special = torch.tensor(SPECIAL, device=DEVICE)
    x[2:16, :14], y[2:16, :14] = special, special[:, None]
    assert differing(in_mode(each_step, x, y), run(x, y)) == []


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 12))])
def test_a_random_graph_and_its_gradients(seed):
    draw = random.Random(seed)
    dtype = (torch.bfloat16, torch.float32, torch.float16)[seed % 3]
    steps = [(draw.choice(STEPS), draw.randrange(2 + place), draw.randrange(2 + place)) for place in range(14)]
    steps = [each for each in steps if each[0] not in (torch.floor_divide, torch.nextafter)]  # they have no gradient

    def graph(x, y):
        values = [x, y]
        for step, first, second in steps:
            result = step(values[first % len(values)], values[second % len(values)])
            values.append(result.nan_to_num(0.3).clamp(-9, 9))
        return values[2:]

    @torch.enable_grad()
    def with_gradients(run):
        results = run(*inputs)
        return results, torch.autograd.grad(results, inputs, [upstream.to(each.dtype) for each in results])

    inputs, upstream = [mixed(20, 45, dtype=dtype).requires_grad_() for _ in range(2)], mixed(20, 45)
    assert_same_bits(in_mode(with_gradients, graph), with_gradients(compiled(graph)))


@pytest.mark.parametrize("family", [slow(name) for name in FAMILIES])
@dtypes(torch.bfloat16, torch.float32)
def test_the_case_table_with_its_gradients(family, dtype):
    cases = {name: case for name, case in FAMILIES[family].items() if name not in WITHOUT_BACKWARD}

    def each_case(pairs):
        return {name: case(*pairs[name]) for name, case in cases.items()}

    @torch.enable_grad()
    def with_gradients(run):
        pairs = {name: (x.clone().requires_grad_(), w.clone().requires_grad_()) for name in cases}
        results = run(pairs)
        ends = [each for each in results.values() if each.requires_grad]
        torch.autograd.backward(ends, [each.detach().nan_to_num(0) for each in ends])
        gradients = {(name, i): each.grad for name in cases for i, each in enumerate(pairs[name])}
        return results | {name: each for name, each in gradients.items() if each is not None}

    x, w = mixed(5, 6, 40, dtype=dtype), mixed(40, 40, dtype=dtype)
    assert differing(with_gradients(compiled(each_case)), in_mode(with_gradients, each_case)) == []


@dtypes(torch.bfloat16, torch.float32)
@torch.enable_grad()
def test_what_dynamo_splits_into_steps_has_the_same_gradients(dtype):
    def spellings(x, a, b):
        in_place = [(x * 1).addcmul_(a, b, value=0.3), (x * 1).addcdiv_(a, b, value=0.3), (x * 1).add_(a, alpha=0.3)]
        return [torch.addcdiv(x, a, b, value=0.3), x.addcdiv(a, b, value=0.3), (x * 1).addcdiv_(a, b), *in_place]

    def with_gradients(run):
        results = run(*inputs)
        return results, torch.autograd.grad(results, inputs, [upstream] * len(results))

    *inputs, upstream = [mixed(20, 45, dtype=dtype).requires_grad_() for _ in range(4)]
    assert_same_bits(in_mode(with_gradients, spellings), in_mode(with_gradients, rewritten(spellings)))


@pytest.mark.parametrize("name", ["max", "min", "median", "nanmedian", "prod", "cumprod"])
@torch.enable_grad()
def test_a_gradient_that_autograd_traces_otherwise(name):
    def fn(x):
        return x.cumprod(1) if name == "cumprod" else getattr(x, name)()

    def gradient(run):
        return torch.autograd.grad(result := run(x), x, -0.3 * torch.ones_like(result))

    x = (mixed(3, 9) + 2).requires_grad_()
    want = gradient(compiled(fn))
    assert_same_bits(in_mode(gradient, fn), want)
    assert not torch.utils._python_dispatch._get_current_dispatch_mode()


@dtypes()
def test_the_next_float_is_eagers(dtype):
    x = torch.tensor([*SPECIAL, 1, -1, torch.finfo(dtype).max, torch.finfo(dtype).tiny], device=DEVICE).to(dtype)
    assert_same_bits(in_mode(torch.nextafter, x[:, None], x), torch.nextafter(x[:, None], x))


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_autocast_in_each_grad_mode(grad_mode):
    layer, x = torch.nn.MultiheadAttention(40, 4, device=DEVICE).eval(), mixed(3, 6, 40)

    def attend(x):
        with torch.autocast(DEVICE, torch.bfloat16):
            hidden = layer(x, x, x, need_weights=False)[0]
            return F.layer_norm(hidden @ hidden.mT, [6]).softmax(-1)

    want = compiled(attend)(x)
    with grad_mode():
        assert_same_bits(in_mode(attend, x), want)


def test_gathered_experts_have_the_bits_of_the_grouped_product():
    experts, x, ids = mixed(3, 96, 200), mixed(6, 200).relu(), torch.tensor([0, 0, 1, 1, 2, 2], device=DEVICE)

    def products():
        grouped = torch.ops.bi_compile.grouped_matmul(x, experts.mT, ids.new_tensor([2, 4, 6]), False)
        return grouped, torch.bmm(experts[ids], x[..., None])[..., 0], (x[:, None] @ experts.mT[ids])[:, 0]

    assert_same_bits(in_mode(products), [compiled(products)()[0]] * 3)


def test_a_sum_over_a_selection_that_may_be_empty():
    def totals(x, mask):
        return x[mask].sum(0), x[mask].mean(), (x[mask] ** 2).sum()

    run, x = compiled(totals), mixed(9, 5)
    for mask in (x[:, 0] > 0, x[:, 0] > 1e9):
        assert_same_bits(run(x, mask), in_mode(totals, x, mask))
    assert run(x, mask)[0].tolist() == [0] * 5


def test_the_last_of_many_writes_wins():
    index, values = torch.randint(7, (100_000,), device=DEVICE), mixed(100_000)
    want = torch.stack([values[index == place][-1] for place in range(7)])
    with mode():
        x = values.new_zeros(7)
        results = x.index_put([index], values), x.scatter(0, index, values), x.index_copy(0, index, values)
        x[index] = values
    assert_same_bits([*results, x], [want] * 4)


@pytest.mark.parametrize("part", range(8))
def test_a_slice_of_the_operator_database_in_every_form(part):
    pytest.importorskip("expecttest")
    import executors

    assert "same" in [executors.against_stock(name) for name in executors.NAMES[part::80]]
