"""The passes that only save time change no bit."""

import contextlib
import gc
import re

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same_bits, compiled, dtypes, mixed, slow
from torch._inductor.utils import run_and_get_code

from bi_compile import set_batch_invariant_mode
from bi_compile.passes import pipeline
from bi_compile.passes.inductor import shortcuts
from bi_compile.passes.optimize import attention_inputs


def block(x, weights, mask, angles):
    """Something for each of them: siblings, repeated heads, one mask twice, a sum of squares, a costly broadcast."""
    q, k, v = (F.linear(x, weights[each]).view(3, 9, 4, 16).transpose(1, 2) for each in range(3))
    k, v = (each[:, :2, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for each in (k, v))
    attended = F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, k, v, mask), k, v, mask)
    attended = attended + (q @ k.mT).relu() @ v
    image = (attended * attended).mean(-1, keepdim=True).rsqrt() * attended
    experts = weights[torch.arange(27, device=DEVICE) % 3] @ x[..., None]
    return F.conv2d(image, weights[0, :4, :4, None, None]) + image, experts, x.view(-1, 1) * angles.cos()


def kernels(code):
    """Without the comments and numbers that tell one compilation from another."""
    return [re.sub(r"#.*", "", each) for each in code]


@dtypes(torch.bfloat16, slow(torch.float32))
@pytest.mark.parametrize("trains", [False, slow(True)])
def test_without_them_the_code_differs_and_the_bits_do_not(monkeypatch, dtype, trains):
    x, weights = (mixed(*shape, dtype=dtype).requires_grad_(trains) for shape in [(27, 64), (3, 64, 64)])
    others = torch.rand(3, 1, 9, 9, device=DEVICE) > 0.3, mixed(640, dtype=dtype)

    def run():
        with torch.set_grad_enabled(trains):
            results = compiled(block)(x, weights, *others)
            return results, torch.autograd.grad(results, (x, weights), results) if trains else ()

    want, optimized = run_and_get_code(run)
    monkeypatch.setattr(pipeline, "JOINT_OPTIMIZATIONS", [])
    monkeypatch.setattr(pipeline, "MERGES", [])
    monkeypatch.setattr(pipeline, "OPTIMIZATIONS", [])
    got, plain = run_and_get_code(run)
    assert_same_bits(got, want)
    assert kernels(optimized) != kernels(plain)
    assert "bi_compile.exact_sum.default(" not in optimized[0]
    merged = ["bi_compile_sibling_matmul(" in code[0] for code in (optimized, plain)]
    assert merged == [True, False]


@pytest.mark.gpu
@pytest.mark.parametrize(("dynamic", "trains"), [(False, False), (True, False), (True, True)])
def test_normed_and_rotated_heads_are_not_copied(monkeypatch, dynamic, trains):
    def rotated(x):
        x = (weight * (x.float() * (x.float().pow(2).mean(-1, True) + 1e-6).rsqrt()).to(x.dtype)).transpose(1, 2)
        return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin

    def attend(q, k, v):
        keys, values = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (rotated(k), v.transpose(1, 2)))
        return F.scaled_dot_product_attention(rotated(q), keys, values, is_causal=True).transpose(1, 2).flatten(2)

    @torch.set_grad_enabled(trains)
    def run():
        out = compiled(attend, dynamic=None)(*heads)
        return out, torch.autograd.grad(out, heads, out) if trains else ()

    heads = [mixed(3, 300, count, 64, dtype=torch.bfloat16).requires_grad_(trains) for count in (8, 4, 4)]
    weight, cos, sin = (mixed(*shape, dtype=torch.bfloat16) for shape in [(64,), *[(3, 1, 300, 64)] * 2])
    for x in (*heads, cos, sin) if dynamic else ():
        torch._dynamo.mark_dynamic(x, [0, x.shape.index(300)])
    got, (code, *_) = run_and_get_code(run)
    with set_batch_invariant_mode():
        assert_same_bits(got[0], attend(*heads))
    if not trains:
        assert code.count(".run(") == 2
        return
    others = [each for each in pipeline.OPTIMIZATIONS if each is not attention_inputs.store_heads_as_traced]
    monkeypatch.setattr(pipeline, "OPTIMIZATIONS", others)
    want, (with_copies, _) = run_and_get_code(run)
    assert_same_bits(got, want)
    assert code.count(".run(") < with_copies.count(".run(")


@pytest.mark.gpu
def test_a_split_sum_takes_no_remainder_and_every_term():
    def columns(x, y):
        return (x * y).sum((0, 1))

    def operands(*rows):
        return mixed(*rows, 128), mixed(*rows, 1)

    run, first = compiled(columns, dynamic=None), operands(5, 1300)
    for x in first:
        torch._dynamo.maybe_mark_dynamic(x, (0, 1))
    _, (code,) = run_and_get_code(run, *first)
    assert code.count(".run(") > 2 and "% (ks" not in code
    for given in (first, operands(3, 7), operands(7, 2003)):
        with set_batch_invariant_mode():
            want = columns(*given)
        assert_same_bits(run(*given), want)


@pytest.mark.gpu
def test_a_decode_step_sees_the_weights_that_were_written_just_before_it():
    def step(x):
        for weight in weights:
            x = F.linear(x, weight)
        return x

    def update(weight, a, b):
        weight.copy_(F.linear(a, b).tanh() / 16)  # a long chain, and then a kernel that lets the next start at once

    x, *weights = (mixed(rows, 256, dtype=torch.bfloat16) / 16 for rows in (2, *[256] * 8))
    a, b = (mixed(256, 2**16, dtype=torch.bfloat16) for _ in "ab")
    run, write = compiled(step), compiled(update)
    write(weights[0], a, b), run(x)
    with torch.cuda.graph(both := torch.cuda.CUDAGraph()):
        write(weights[0], a, b)
        got = run(x)
    for _ in range(5):
        a.normal_()
        both.replay()
        with set_batch_invariant_mode():
            assert_same_bits(got, step(x))


def test_repeated_heads_may_be_none_or_meet_a_length_from_the_data():
    def scores(q, k, kept):
        repeated = [k[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2).mT for group in (3, 0)]
        return (q * 2)[:, :, kept.nonzero()[:, 0]] @ repeated[0], q[:, :0] @ repeated[1]

    operands = mixed(2, 6, 5, 8), mixed(2, 2, 7, 8), torch.arange(5, device=DEVICE) != 1
    with set_batch_invariant_mode():
        want = scores(*operands)
    assert_same_bits(compiled(scores)(*operands), want)


@pytest.mark.parametrize("dynamic", [False, slow(True)])
def test_the_shortcuts_leave_the_code_as_it_is(monkeypatch, dynamic):
    def layers(x, weight, angles):
        for _ in range(2):
            x = F.rms_norm(F.linear(x, weight), [64]) * angles
        return x

    def run():
        torch.compiler.reset()
        with torch._inductor.config.patch(fx_graph_cache=False):
            return kernels(run_and_get_code(compiled(layers, dynamic=dynamic), *operands)[1])

    operands, thresholds = (
        [mixed(*shape, dtype=torch.bfloat16) for shape in [(27, 64), (64, 64), (64,)]],
        gc.get_threshold(),
    )
    quick = run()
    assert gc.get_threshold() == thresholds
    monkeypatch.setattr(shortcuts, "_taking", lambda _: contextlib.nullcontext())
    assert run() == quick


@pytest.mark.parametrize(("queries", "keys"), [(3, 700), (70, 70), slow(1100, 1100)])
def test_attention_is_written_in_the_layout_of_its_queries(queries, keys):
    q, k, v = (mixed(2, heads, n, 64, dtype=torch.bfloat16) for heads, n in [(12, queries), (4, keys), (4, keys)])
    operands = q, k, v, None, None, queries == keys, None
    want = torch.ops.bi_compile.attention(*operands).transpose(1, 2)
    assert_same_bits(torch.ops.bi_compile.attention_by_head(*operands), want)
    if DEVICE == "cuda":
        is_causal = queries == keys
        run = compiled(lambda *x: F.scaled_dot_product_attention(*x, is_causal=is_causal, enable_gqa=True))
        got, (code,) = run_and_get_code(run, q, k, v)
        assert_same_bits(got, want)
        assert got.is_contiguous() and "async_compile.triton(" not in code
