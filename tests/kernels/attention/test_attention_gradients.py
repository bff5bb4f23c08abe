"""The backward pass of attention, through its autograd formula, on the C++ and the Triton kernels."""

import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from attention_cases import causal, heads, kept, padded, reference, triton_call, triton_forward
from support import DEVICE, assert_close_to, assert_same_bits, compiled, doubled, dtypes, mixed, slow
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from bi_compile import set_batch_invariant_mode
from bi_compile.kernels.attention import op as operators
from bi_compile.kernels.attention.call import Upstream
from bi_compile.passes.rules.attention import Attention
from bi_compile.passes.rules.varlen import varlen_attention

GPU = torch.cuda.is_available()
LENGTH = 300 if GPU else 150
each_dtype = dtypes() if GPU else dtypes(torch.float32)


@pytest.fixture(params=["cpp", "triton"])
def device(request, monkeypatch):
    if request.param == "cpp":
        return "cpu"
    if request.getfixturevalue("triton_device") == "cuda":
        return "cuda"
    from bi_compile.kernels.attention.backward_gpu import plan
    from bi_compile.kernels.runtime.chip import HOPPER

    def as_on_a_gpu(call):
        if call.summary is not None:
            return call
        return triton_call(*call[:4], call.causal, call.seeds)._replace(threshold=call.threshold)

    def forward(call, out, lse):
        torch._foreach_copy_([out, lse], triton_forward(as_on_a_gpu(call)))

    def backward(call, *others):
        gradients, of_scores, upstream = others[:3], others[3], Upstream(*others[4:])
        for each in gradients:
            each.fill_(torch.nan)
        for plans in plan(gradients, of_scores, upstream, as_on_a_gpu(call), "triton", HOPPER._replace(processors=2)):
            for launch in plans[0]:
                launch.run(call.q.device)

    kernels = {"attention/cpu_forward": forward, "attention/cpu_backward": backward}
    monkeypatch.setattr(operators, "on_cpu", lambda source, *operands: kernels[source](*operands))
    return "cpu"


def ours(q, k, v, mask=None, is_causal=False, seeds=None, dropout=0.0):
    return Attention.apply(q, k, v, mask, None, is_causal, None, seeds, dropout)[0].transpose(1, 2)


@torch.enable_grad()
def gradients(fn, upstream, *tensors, **arguments):
    """The result, and the gradient of each floating-point tensor."""
    tensors = [x.clone().requires_grad_(x.is_floating_point()) for x in tensors]
    out = fn(*tensors, **arguments)
    return out.detach(), *torch.autograd.grad(out, [x for x in tensors if x.requires_grad], upstream.to(out.dtype))


def assert_right(got, upstream, *tensors, **arguments):
    for index, pair in enumerate(zip(got, gradients(reference, upstream, *doubled(tensors), **arguments), strict=True)):
        assert_close_to(*pair, 12, what=f"result {index}")


def ungrouped(tensors):
    """Eager code sums a group's gradients here, and its order is not ours."""
    return [x.repeat_interleave(4 // x.shape[1], 1) for x in tensors]


@each_dtype
@pytest.mark.parametrize("device", ["cpp", slow("triton")], indirect=True)
@pytest.mark.parametrize("window", [None, 20, "bidirectional"])
def test_gradients_are_right_and_ignore_padding(device, dtype, window):
    tensors, upstream = ungrouped(heads(LENGTH, dtype, device)), heads(LENGTH, dtype, device)[0]
    upstream[:, :, :5] = upstream[:, 1, 70] = 0  # as for a prompt without a loss
    mask = causal(LENGTH, device, window) if window != "bidirectional" else causal(LENGTH, device) | True
    alone = gradients(ours, upstream, *tensors, mask)
    assert_right(alone, upstream, *tensors, mask)
    if window != 20:
        assert_same_bits(gradients(ours, upstream, *tensors, is_causal=window is None), alone, "without a mask")
    for left, right, filler in [(37, 5, torch.nan), (1, 0, 7.0)]:
        *batch, batch_mask = padded(tensors, mask, left, right, filler)
        batch_mask[1, :, :left, left : left + LENGTH] = batch_mask[1, :, left + LENGTH :, left : left + LENGTH] = True
        got = gradients(ours, padded([upstream], mask, left, right, 0)[0], *batch, batch_mask)
        assert_same_bits([x[1:, :, left : left + LENGTH] for x in got], alone, f"padding of {filler}")
        assert not any(x[1, :, :left].any() or x[1, :, left + LENGTH :].any() for x in got[1:])


@each_dtype
def test_packed_documents_have_their_own_gradients(device, dtype):
    tensors, mask = [heads(75, dtype, device)[0], *ungrouped(heads(75, dtype, device))], causal(75, device)
    alone = gradients(ours, *tensors, mask)
    packed = [x.repeat(1, 1, 2, 1) for x in tensors]
    got = gradients(ours, *packed, torch.block_diag(mask[0, 0], mask[0, 0])[None, None])
    assert_same_bits(got, [x.repeat(1, 1, 2, 1) for x in alone])


@each_dtype
@pytest.mark.parametrize("dim, value_dim", [(3, 5), slow(128, 128), slow(192, 40), slow(24, 288)])
def test_any_head_size_with_a_bias_and_dropout(device, dtype, dim, value_dim):
    q, k, v = heads(70, dtype, device, 2, dim, value_dim)
    q, upstream, bias = (
        q[:, :, :40],
        *(mixed(n, 4, 40, m, dtype=dtype, device=device) for n, m in [(2, value_dim), (1, 70)]),
    )
    bias[:, :, 7] = bias[:, 1, :, 20:30] = -torch.inf
    bias[:, 2] = 0
    seeds = torch.randint(2**31 - 1, (2, 40, 4), dtype=torch.int32, device=device)
    got = gradients(ours, upstream, q, k, v, bias, seeds=seeds, dropout=0.3)
    assert_right(got, upstream, q, k, v, bias, keep=kept(seeds, 70, 0.3))


@pytest.mark.gpu
@dtypes(torch.bfloat16, torch.float16)
@pytest.mark.parametrize("dim, value_dim", [(128, 128), (80, 40)])
def test_the_overlapped_schedule_agrees_on_every_kind_of_mask(monkeypatch, dtype, dim, value_dim):
    """Each program takes several jobs, and the last tile is not full."""
    from bi_compile.kernels.attention import backward_gpu
    from bi_compile.kernels.runtime.chip import chip_of

    if not (chip := chip_of(torch.device("cuda", 0))).runs_gluon:
        pytest.skip("needs Hopper")
    tensors = [(x / 16).clamp(-2, 2) for x in heads(1100, dtype, "cuda", 1, dim, value_dim)]
    upstream, mask = torch.randn(1, 4, 1100, value_dim, dtype=dtype, device="cuda"), causal(1100, "cuda")
    upstream[:, :, :133] = upstream[:, 1, 700] = 0
    documents = torch.block_diag(*(causal(length, "cuda")[0, 0] for length in (701, 399)))[None, None]
    calls = {
        "unmasked": (upstream, *tensors),
        "causal": (upstream, *tensors, None, True),
        "fewer keys": (upstream, tensors[0], *(x[:, :, :300] for x in tensors[1:]), None, True),
        "window": (upstream, *tensors, causal(1100, "cuda", window=400)),
        "packed": (upstream, *tensors, documents),
        "holes": (upstream, *tensors, mask.index_fill(3, torch.tensor(900, device="cuda"), False)),
    }
    for filler in (1.0, torch.nan):
        calls[f"padded with {filler}"] = (
            padded([upstream], mask, 237, 50, 0)[0],
            *padded(tensors, mask, 237, 50, filler),
        )

    def run(way, gradient, q, k, v, mask=None, is_causal=False):
        def gradients_into(*operands):
            for plans in backward_gpu.plan(*operands, way, chip._replace(processors=5)):
                for launch in plans[0]:
                    launch.run(q.device)

        monkeypatch.setattr(backward_gpu, "gradients_into", gradients_into)
        return gradients(ours, gradient, q, k, v, mask=mask, is_causal=is_causal)

    for name, call in calls.items():
        want = run("triton", *call)
        assert all(x.isfinite().all() and x.any() for x in want[1:])
        assert_same_bits(run("gluon", *call), want, name)


@each_dtype
def test_the_training_pass_has_the_bits_of_inference(dtype):
    q, k, v = heads(600, dtype, DEVICE, dim=128)
    for rows in (slice(None), slice(-1, None)):
        operands = q[:, :, rows], k, v, causal(600, DEVICE)[:, :, rows], None, False, None
        assert_same_bits(operators.attention_for_training(*operands, None, 0)[0], operators.attention(*operands))


@pytest.mark.slow
def test_dropout_keeps_its_share_and_its_mean_and_warns():
    q, v = torch.zeros(8, 4, 64, 16, device=DEVICE), torch.eye(64, device=DEVICE).expand(8, 4, -1, -1)
    run = compiled(lambda v: torch.nn.functional.scaled_dot_product_attention(q, q, v, dropout_p=0.25))
    with pytest.warns(UserWarning, match="random operator"):
        weights, of_v = gradients(run, v, v)
    torch.testing.assert_close(of_v, weights.mT)
    torch.testing.assert_close(weights.unique(), torch.tensor([0, 1 / 48], device=DEVICE))
    keep, other = (x.sign() - 0.75 for x in (weights, gradients(run, v, v)[0]))
    assert abs(keep.mean()) < 0.005
    for neighbour in (other, *(keep.roll(1, dim) for dim in range(4))):
        assert abs((keep * neighbour).mean()) < 0.003


@pytest.mark.slow
def test_grouped_and_repeated_heads_have_one_gradient():
    def both(q, k, v):
        attend = torch.nn.functional.scaled_dot_product_attention
        repeated = [x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for x in (k[1:], v[1:])]
        return torch.cat([attend(q[:1], k[:1], v[:1], enable_gqa=True), attend(q[1:], *repeated)])

    tensors = [mixed(1, count, 50, 32, dtype=torch.bfloat16).repeat(2, 1, 1, 1) for count in (8, 8, 2, 2)]
    assert_same_bits(*zip(*gradients(compiled(both), *tensors), strict=True))


def bounds(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def one_sequence(q, k, v, window):
    """Its last query lies at its last key."""
    ahead = torch.arange(len(k), device=k.device) - torch.arange(len(k) - len(q), len(k), device=k.device)[:, None]
    mask = (ahead >= (-len(k) if window[0] < 0 else -window[0])) & (ahead <= (len(q) if window[1] < 0 else window[1]))
    return F.scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in (q, k, v)), mask)[0].transpose(0, 1)


@each_dtype
@pytest.mark.parametrize("window, queries", [
    ((-1, -1), (5, 70, 0, 33)),
    ((-1, 0), (5, 70, 0, 33)),
    ((20, 0), (5, 70, 0, 33)),
    slow((9, 4), (5, 70, 0, 33)),
    ((-1, 0), (9, 1, 0, 20)),
])  # fmt: skip
def test_varlen_has_the_bits_of_each_sequence_alone(device, dtype, window, queries):
    keys = 5, 70, 3, 33
    q, upstream, k, v = (torch.randn(sum(each), 2, 32).to(device, dtype) for each in (queries, queries, keys, keys))
    lengths = bounds(queries, device), bounds(keys, device), 70, 70
    with set_batch_invariant_mode():
        got = gradients(lambda *x: varlen_attn(*x, *lengths, window_size=window), upstream, q, k, v)
        parts = zip(upstream.split(queries), q.split(queries), k.split(keys), v.split(keys), strict=True)
        alone = [gradients(one_sequence, *each, window=window) for each in parts]
    assert_same_bits(got, tuple(map(torch.cat, zip(*alone, strict=True))))


def test_varlen_in_a_graph_with_its_logarithms_and_unused_tokens(without_inductor):
    def attend(q, k, v):
        out, lse = varlen_attn(q, k, v, cuts, cuts, 40, 40, return_aux=AuxRequest(lse=True), scale=0.3)
        return torch.cat([out, lse.T[:, :, None]], 2)

    cuts, upstream = bounds((40, 7), DEVICE), torch.randn(50, 2, 17, device=DEVICE)
    q, k, v = torch.randn(3, 50, 2, 16, device=DEVICE)
    got = gradients(compiled(attend), upstream, q, k, v)
    with set_batch_invariant_mode():
        assert_same_bits(gradients(attend, upstream, q, k, v), got)
        with pytest.raises(RuntimeError, match="as many sequences"):
            varlen_attn(q, k, v, cuts, cuts[:2], 40, 40)
    want = (torch.einsum("qhd,khd->qhk", q[40:47].double(), k[40:47].double()) * 0.3).logsumexp(2)
    assert_close_to(got[0][40:47, :, 16], want, 12)
    assert not any(x[47:, :, :16].any() for x in got)


@pytest.mark.parametrize("with_result", [True, False])
def test_the_logarithms_of_varlen_have_gradients(with_result):
    def attend(q, k, v):
        out, lse, _ = varlen_attention(q, k, v, cuts, cuts, 40, 40, scale=0.3, return_lse=True)
        return torch.cat([out, lse.T[:, :, None]], 2)

    def written_out(q, k, v):
        scores = torch.einsum("qhd,khd->qhk", q, k) * 0.3
        return torch.cat([torch.einsum("qhk,khd->qhd", scores.softmax(2), v), scores.logsumexp(2, keepdim=True)], 2)

    cuts, upstream = bounds((40,), DEVICE), torch.randn(40, 2, 17, device=DEVICE)
    upstream[:, :, :16] *= with_result
    operands = torch.randn(3, 40, 2, 16, device=DEVICE)
    wanted = gradients(written_out, upstream.double(), *operands.double())
    assert wanted[1].any() and wanted[2].any()
    for got, want in zip(gradients(attend, upstream, *operands), wanted, strict=True):
        torch.testing.assert_close(got, want.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif("block_table" not in inspect.signature(varlen_attn).parameters, reason="needs a newer torch")
def test_varlen_with_a_block_table():
    q, (k, v) = torch.randn(4, 4, 16, device=DEVICE), torch.randn(2, 5, 8, 2, 16, device=DEVICE)
    table, used = (torch.tensor(each, device=DEVICE).int() for each in ([[3, 0], [1, -1]], [11, 6]))
    settings = {"window_size": (-1, 0), "enable_gqa": True}
    packed = [torch.cat([x[3], x[0, :3], x[1, :6]]) for x in (k, v)]
    with set_batch_invariant_mode():
        got = varlen_attn(
            q, k, v, cuts := bounds((3, 1), DEVICE), None, 3, 11, seqused_k=used, block_table=table, **settings
        )
        assert_same_bits(got, varlen_attn(q, *packed, cuts, bounds((11, 6), DEVICE), 3, 11, **settings))
