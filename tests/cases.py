"""The case table. Each entry takes a batch `x` [rows, 6, 40] and weights `w` [40, 40], and keeps rows first."""

import functools

import torch
import torch.nn.functional as F

from bi_compile.passes.registry import REWRITES
from bi_compile.passes.rules.special_functions import _from_pytorch

sdpa = F.scaled_dot_product_attention


def split(x):
    """[rows, 4 heads, 6, 10]"""
    return x.unflatten(2, (4, 10)).transpose(1, 2)


def image(x):
    return x.unflatten(2, (5, 8))


def bins(x):
    return torch.arange(40, device=x.device) % 3


def wide(x):
    """For operators that eager PyTorch lacks in 16 bits."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def lower(x):
    return torch.ones(6, 6, dtype=torch.bool, device=x.device).tril()


PRODUCTS = {
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "linear of a strided input": lambda x, w: F.linear(x[:, -1:], w, w[0]),
    "linear to one output": lambda x, w: F.linear(x, w[0]),
    "linear, then changed in place": lambda x, w: F.linear(x, w).relu_(),
    "addmm with factors": lambda x, w: torch.addmm(x[:, 0, :1], x[:, 1], w, beta=0.5, alpha=-3),
    "addmm without its product": lambda x, w: torch.addmm(x[:, 0], x[:, 1], w, alpha=0),
    "baddbmm": lambda x, w: torch.baddbmm(w[0, :6], x, x.mT),
    "addbmm": lambda x, w: torch.addbmm(w[0], x.transpose(0, 1), w.expand(6, -1, -1), beta=2),
    "mv": lambda x, w: torch.mv(x[:, 0], w[0]),
    "addmv": lambda x, w: torch.addmv(x[:, 0, 0], x[:, 1], w[0], alpha=2),
    "dot": lambda x, w: x * torch.dot(w[0], w[1]),
    "matrix times batch": lambda x, w: w @ x.mT,
    "vector times batch": lambda x, w: w[0] @ x.mT,
    "broadcast matmul": lambda x, w: split(x) @ w.view(4, 10, 40),
    "no inner dimension": lambda x, w: x[..., :0] @ w[:0],
    "einsum": lambda x, w: torch.einsum("bhld,bhsd->blhs", split(x), split(x)),
    "einsum of three": lambda x, w: torch.einsum("bsi,ij,bsj->b", x, w, x),
    "einsum with an ellipsis": lambda x, w: torch.einsum("...k,nk", x, w),
    "einsum with a diagonal": lambda x, w: torch.einsum("bii,ij->bj", x[..., :6], w[:6]),
    "einsum that broadcasts": lambda x, w: torch.einsum("bsk,sk,n->bn", x, w[:1], w[1]),
    "einsum, then a view": lambda x, w: torch.einsum("bsk,nk->bsn", x, w).view(len(x), -1),
    "tensordot": lambda x, w: torch.tensordot(x, w[:6], 2),
    "multi_dot": lambda x, w: torch.linalg.multi_dot([x[:, 0], w, w[:, :3]]),
}
REDUCTIONS = {
    "sum": lambda x, w: x.sum((1, -1)),
    "sum in another type": lambda x, w: x.sum(1, keepdim=True, dtype=torch.float64),
    "sum of nothing": lambda x, w: x[:, :0].sum(1),
    "sum of booleans": lambda x, w: (x > 0).sum(2) + (x > 0).sum(2, dtype=x.dtype),
    "sum of a scalar": lambda x, w: x * w[0, 0].sum(0),
    "nansum": lambda x, w: x.log().nansum(2),
    "mean": lambda x, w: x.mT.mean(2),
    "mean of nothing": lambda x, w: x[:, :0].mean(1),
    "var": lambda x, w: x.var(2),
    "var without freedom": lambda x, w: x[:, :1].var(1),
    "std_mean": lambda x, w: torch.stack(torch.std_mean(x, (1, 2), correction=0.5), 1),
    "norms": lambda x, w: torch.stack([x.norm(p, 2) for p in (0, 1, 2, 3.5, -1, torch.inf, -torch.inf)], 1),
    "matrix norm": lambda x, w: torch.linalg.matrix_norm(x),
    "softmax": lambda x, w: x.softmax(1),
    "softmax in another type": lambda x, w: x.softmax(-1, dtype=torch.float64),
    "log_softmax": lambda x, w: x.log_softmax(-1),
    "logsumexp": lambda x, w: x.logsumexp((1, 2)),
    "layer_norm": lambda x, w: F.layer_norm(x, (6, 40), w[:6], w[6:12]),
    "rms_norm": lambda x, w: F.rms_norm(x, (40,), w[0], 1e-6),
}
ATTENTION = {
    "attention": lambda x, w: sdpa(split(x), split(x), split(x.flip(1))),
    "causal attention with fewer queries": lambda x, w: sdpa(split(x)[:, :, :4], split(x), split(x), is_causal=True),
    "grouped heads": lambda x, w: sdpa(split(x), split(x)[:, :2], split(x)[:, 2:], lower(x), enable_gqa=True),
    "one key head": lambda x, w: sdpa(split(x), split(x)[:, :1], split(x)[:, 1:2], w[:6, :6], scale=0.2),
    "keys shared by the batch": lambda x, w: sdpa(split(x), w.view(4, 40, 10), w.view(4, 40, 10)),
    "attention without heads": lambda x, w: sdpa(x, x, x[..., :7], x[:, :1, :6]),
    "attention in five dimensions": lambda x, w: sdpa(*[split(x).unflatten(1, (2, 2))] * 3, x[:, None, None, :, :6]),
    "an expanded mask": lambda x, w: sdpa(*[split(x)] * 3, x[:, None, :1, :6].expand(-1, 4, 6, 6)),
    "no keys": lambda x, w: sdpa(split(x), split(x)[:, :, :0], split(x)[:, :, :0]),
}
CONVOLUTIONS = {
    "conv1d": lambda x, w: F.conv1d(x, w[:5, :18].reshape(5, 6, 3), w[0, :5], stride=2, padding=3, dilation=2),
    "grouped conv2d": lambda x, w: F.conv2d(image(x), w[:6, :12].reshape(6, 2, 3, 2), padding=1, groups=3),
    "depthwise conv2d": lambda x, w: F.conv2d(image(x), w[:12, :9].reshape(12, 1, 3, 3), w[0, :12], (2, 1), groups=6),
    "conv3d": lambda x, w: F.conv3d(image(x)[:, None], w[:3, :8].reshape(3, 1, 2, 2, 2), stride=3),
    "transposed conv2d": lambda x, w: F.conv_transpose2d(
        image(x), w[:6, :18].reshape(6, 2, 3, 3), w[0, :4], 3, 4, 1, 2
    ),
    "group norm": lambda x, w: F.group_norm(x, 3, w[0, :6]),
    "instance norm": lambda x, w: F.instance_norm(x),
    "bicubic": lambda x, w: F.interpolate(image(x), (7, 7), mode="bicubic"),
    "average pool": lambda x, w: F.avg_pool2d(image(x), 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive pool": lambda x, w: F.adaptive_avg_pool2d(image(x), (3, 5)),
    "max pool": lambda x, w: F.max_pool2d(image(x), 3, 2, 1),
    "antialiased": lambda x, w: F.interpolate(wide(image(x)), (3, 11), mode="bilinear", antialias=True),
    "antialiased to the same height": lambda x, w: F.interpolate(
        wide(image(x)), None, (1.1, 0.6), "bilinear", antialias=True
    ),
    "replicated edges": lambda x, w: F.pad(image(x), (2, 1, -1, 3), mode="replicate"),
}
SCANS_AND_SCATTERS = {
    "cumsum": lambda x, w: x.cumsum(1),
    "logcumsumexp": lambda x, w: x.logcumsumexp(2),
    "sums into integers": lambda x, w: (x * 8).cumsum(1, dtype=torch.int32) + x.sum(1, True, dtype=torch.int64),
    "prod": lambda x, w: x.prod(1),
    "triangular solve": lambda x, w: torch.linalg.solve_triangular(wide(w[:6, :6].abs() + 1), wide(x), upper=True),
    "index_add": lambda x, w: x[..., :3].index_add(2, bins(x), x, alpha=2),
    "scatter mean": lambda x, w: x.scatter_reduce(2, bins(x).expand_as(x), x, "mean", include_self=False),
    "embedding_bag": lambda x, w: F.embedding_bag((x[:, 0] > 0) + bins(x), w, mode="sum", per_sample_weights=x[:, 1]),
    "embedding": lambda x, w: F.embedding((x[:, 0] > 0) + bins(x), w, 2),
    "rare rows": lambda x, w: x.repeat(1, 1, 2).index_add(2, bins(x)[:4], x[..., :4]),
    "gather": lambda x, w: x.log_softmax(2).gather(2, x[..., :3].argsort(2) // 2),
    "gather of one": lambda x, w: x.log_softmax(1).gather(1, x.argmax(1, True)),
    "topk": lambda x, w: x.topk(3).values,
    "mode": lambda x, w: x.round().mode(2).values + 0.0,
    "median": lambda x, w: x.median(2).values,
    "cross entropy": lambda x, w: F.cross_entropy(x, bins(x).expand(len(x), -1), reduction="none"),
    "cdist": lambda x, w: torch.cdist(wide(x[:, 0]), wide(w), compute_mode="donot_use_mm_for_euclid_dist"),
    "complex product": lambda x, w: torch.view_as_real(
        x * torch.polar(wide(x), wide(x)) * torch.polar(*wide(w[:2])) * 2
    ),
}
# Eager's gradient of the last is not that of its own forward pass.
WITHOUT_BACKWARD = {"sums into integers", "complex product", "antialiased to the same height"}
FAMILIES = {
    "products": PRODUCTS,
    "reductions": REDUCTIONS,
    "attention": ATTENTION,
    "convolutions": CONVOLUTIONS,
    "scans and scatters": SCANS_AND_SCATTERS,
}
CASES = {name: case for family in FAMILIES.values() for name, case in family.items()}


def special_functions(x, w):
    """In each of their forms."""
    names = {op.overloadpacket for op, rule in REWRITES.items() if getattr(rule, "func", None) is _from_pytorch}
    operands = {1: [(x,)], 2: [(x, w[0]), (x, 3), (0.3, x)]}
    return [op(*each) for op in sorted(names, key=str) for each in operands[len(op.default._schema.arguments)]]


def packed(kind, x):
    layer = torch.nn.RNN(40, 3, nonlinearity=kind) if kind == "relu" else getattr(torch.nn, kind)(40, 3)
    return layer.to(x.device)(torch.nn.utils.rnn.pack_sequence([x[0], x[1, :4]]))


def recurrent(layer, gates, x, w):
    state = x[None, 0, :, :4].contiguous()
    weights = [w[: 4 * gates], w[: 4 * gates, :4], w[0, : 4 * gates], w[1, : 4 * gates]]
    initial = [state, state] if gates == 4 else state
    return layer(x, initial, [each.contiguous() for each in weights], True, 1, 0.0, False, False, False)[0]


def projections(w):
    return w.repeat(3, 1), w[0].repeat(3), w, w[0]


def eight_bits(w):
    return w[:16, :32].to(torch.float8_e4m3fn), w[:32, :32].to(torch.float8_e4m3fn).t()


def gradient(fn, x):
    with torch.inference_mode(False), torch.enable_grad():
        return fn(x.clone().requires_grad_()).sum().backward()


# With the cases, these reach every rule. tests/bad_operands.py spoils their operands.
aten, prims = torch.ops.aten, torch.ops.prims
RARE_CALLS = {
    "bmm": lambda x, w: torch.bmm(x, x.mT),
    "addmm with GELU": lambda x, w: torch._addmm_activation(w[0], w, w, use_gelu=True),
    "renorm": lambda x, w: w.renorm(2, 0, 1),
    "solve": lambda x, w: torch.linalg.solve(w[:3, :3], x[:, :3, :2]),
    "vdot": lambda x, w: torch.vdot(w[0], w[1]),
    "bilinear": lambda x, w: F.bilinear(w[:2, :3], w[:2, :4], x[:, :3, :4], w[0, :3]),
    "chain_matmul": lambda x, w: torch.chain_matmul(x[0], w, w),
    "scaled_mm": lambda x, w: torch._scaled_mm(*eight_bits(w), w[0, 0], w[1, 0], out_dtype=torch.bfloat16),
    "int8 weights": lambda x, w: torch._weight_int8pack_mm(w[:3, :32].clone(), w[:8, :32].char(), w[0, :8]),
    "grouped_mm": lambda x, w: torch._grouped_mm(
        w[:8, :8].clone(), w[:16, :8].reshape(2, 8, 8), bins(x)[1:3].int() * 4
    ),
    "lstm": lambda x, w: recurrent(torch.lstm, 4, x, w),
    "gru": lambda x, w: recurrent(torch.gru, 3, x, w),
    "rnn": lambda x, w: [recurrent(layer, 1, x, w) for layer in (torch.rnn_tanh, torch.rnn_relu)],
    "fused attention": lambda x, w: torch._native_multi_head_attention(x, x, x, 40, 4, *projections(w)),
    "fused layer": lambda x, w: torch._transformer_encoder_layer_fwd(
        x, 40, 4, *projections(w), False, False, 1e-5, *w[:4], w, w[0], w, w[1]
    ),
    "selections": lambda x, w: (x.kthvalue(2), x.nanmedian(1), x.sort(), x.sort(stable=True)),
    "pointwise": lambda x, w: (x % w[0], x % 2, aten.remainder(2, x), x**2, 2**x, x.fmax(w[0]), x.fmin(w[0])),
    "formulas": lambda x, w: [
        *(each(x, 2, 3) for each in (aten.add.Scalar, aten.sub.Scalar)),
        *(each(x.clone(), x, w[0], value=0.3) for each in (aten.addcmul, aten.addcdiv, aten.addcmul_, aten.addcdiv_)),
        *(x.lerp(w[0], x[0]), prims.fma(x, x, x), x.div(w[0], rounding_mode="floor")),
        *(aten.div.Scalar_mode(x, 2, rounding_mode="trunc"), aten.floor_divide.Scalar(x, 2), x.lerp(w[0], 0.3)),
        *(F.glu(x), x.nextafter(w[0]), x.ldexp(bins(x)), x.erfinv(), x.polygamma(2)),
    ],
    "special functions": special_functions,
    "packed": lambda x, w: [packed(layer, x) for layer in ("LSTM", "GRU", "RNN", "relu")],
    "eager's index_put": lambda x, w: aten._index_put_impl(w, [bins(x)], w, True),
    "moments": lambda x, w: (torch.var_mean(x, 1), x.std(1), x.mean(), prims.sum(x, [1]), prims.var(x, [1], 1)),
    "old norms": lambda x, w: [
        aten.norm(x, 2, *dim, **to) for dim in ((), ([1], False)) for to in ({}, {"dtype": x.dtype})
    ],
    "scans": lambda x, w: (x.cumprod(1), x.prod(), aten._logcumsumexp(x, 1)),
    "distances": lambda x, w: (F.pdist(w), torch.cdist(x, w, compute_mode="use_mm_for_euclid_dist")),
    "put": lambda x, w: [w.put(bins(x), w[0], accumulate) for accumulate in (False, True)],
    "index_put": lambda x, w: (w.index_put([bins(x)], w, True), aten._unsafe_index_put(w, [bins(x)], w, True)),
    "masked index_put": lambda x, w: aten._unsafe_masked_index_put_accumulate(w[0], w[0] > 0, [bins(x)], w[1]),
    "scatter": lambda x, w: [w[0].scatter(0, bins(x), source, reduce="add") for source in (w[1], 2.0)],
    "bags": lambda x, w: aten.embedding_bag(w, bins(x), bins(x)[:3] * 5),
    "pools": lambda x, w: [
        gradient(pool, each)
        for rank, each in ((2, image(x)), (3, image(x)[None]))
        for pool in (
            functools.partial(getattr(F, f"avg_pool{rank}d"), kernel_size=2),
            functools.partial(getattr(F, f"max_pool{rank}d"), kernel_size=2),
            functools.partial(getattr(F, f"adaptive_avg_pool{rank}d"), output_size=2),
            functools.partial(getattr(F, f"adaptive_max_pool{rank}d"), output_size=2),
            functools.partial(getattr(F, f"fractional_max_pool{rank}d"), kernel_size=2, output_size=2),
        )
    ],
    "edges": lambda x, w: [
        gradient(functools.partial(F.pad, pad=pad, mode="replicate"), each)
        for each, pad in ((x, (1, 1)), (image(x), (1,) * 6))
    ],
    "smooth": lambda x, w: gradient(lambda x: F.interpolate(x, (3, 4), mode="bicubic", antialias=True), image(x)),
    "nll_loss": lambda x, w: gradient(lambda x: F.nll_loss(x, bins(x), w[0].clone()), w),
}
